"""Which of a file's weights each module of an empty model gets, checked by name and shape before any is read."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ..precision import is_experts
from .conversion import Weights, weights_of
from .file import GgufFile
from .names import stored_name

Shape = tuple[int, ...]


def layout_of(file: GgufFile, model: Any) -> dict[str, Weights]:
    """By the name of a module, and of its parameter. Experts have a gate, up and down, or a gate_up and down."""
    layout, weights, used = dict[str, Weights](), weights_of(file, model.config), set[str]()
    for module, layer in model.named_modules():
        for key, (name, shape) in _wanted(file.architecture, module, layer, weights).items():
            if name not in weights:
                raise ValueError(f"it lacks the tensor {name!r}")
            if (found := weights[name].shape) != shape:
                raise ValueError(f"the tensor {name!r} has the shape {found}, but the model's sizes need {shape}")
            layout.setdefault(module, {})[key] = weights[name]
            used.add(name)
    for name in weights:
        if name not in used:
            raise ValueError(f"a {file.architecture!r} model has no place for its tensor {name!r}")
    return layout


def _wanted(architecture: str, module: str, layer: Any, weights: Weights) -> dict[str, tuple[str, Shape]]:
    """The stored name and shape of each of its parameters."""
    shapes = {key: tuple(weight.shape) for key, weight in layer.named_parameters(recurse=False)}
    if is_experts(layer):
        base, (experts, width, inner) = stored_name(architecture, module), shapes["down_proj"]
        rows = {"gate_up": 2 * inner} if f"{base}_gate_up_exps.weight" in weights else {"gate": inner, "up": inner}
        shapes = {key: (experts, size, width) for key, size in rows.items()} | {"down": shapes["down_proj"]}
        return {key: (f"{base}_{key}_exps.weight", shape) for key, shape in shapes.items()}
    if "weight" not in shapes:
        shapes |= {"layer_scalar": (1,)} if hasattr(layer, "layer_scalar") else {}  # Gemma 4's, a buffer
        return {key: (stored_name(architecture, f"{module}.{key}"), shape) for key, shape in shapes.items()}
    base = stored_name(architecture, module)
    base = "token_embd" if base == "output" and "output.weight" not in weights else base
    if type(layer) in (nn.Linear, Conv1D):  # only the tensors say whether it has a bias
        shapes = {"weight": shapes["weight"][::-1] if type(layer) is Conv1D else shapes["weight"]}
        shapes |= {"bias": shapes["weight"][:1]} if f"{base}.bias" in weights else {}
    elif isinstance(layer, nn.Conv1d):  # [channels, 1, taps]
        shapes["weight"] = shapes["weight"][::2]
    return {key: (f"{base}.{key}", shape) for key, shape in shapes.items()}
