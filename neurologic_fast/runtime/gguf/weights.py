"""A transformers model with a GGUF file's weights. It is built empty, and checked against the file before any read."""

import contextlib
import functools
import mmap
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.pytorch_utils import Conv1D

from neurologic_kernels.blocks import Arena, Blocks
from neurologic_kernels.linear import BlockWeights, FloatWeights, Matmul, merged

from ...common.progress import progress_bar
from ..precision import is_experts
from ..quantized_layers import QuantizedEmbedding, QuantizedExperts, QuantizedLayer, QuantizedLinear
from .file import FLOAT_TYPES, GgufFile, StoredTensor
from .names import stored_name
from .tensors import TensorReader

_PAIRED_ROTATION = ("llama", "smollm3")
# Rotary factors are read apart, and T5's checkpoints have a bias that their model never uses.
_NO_WEIGHTS = ("rope_freqs", "rope_factors_long", "rope_factors_short", "dec.blk.0.cross_attn_rel_b")

Layout = dict[str, dict[str, StoredTensor]]  # by the name of a module, and of its parameter


@contextlib.contextmanager
def building_model(
    file: GgufFile, config: Any, device: torch.device, dtype: torch.dtype | None, backend: str
) -> Iterator[Any]:
    """It has its weights after the block. Meanwhile another thread has the system clear their pages, which takes longer
    than reading them.
    """
    with torch.device("meta"):
        loader = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        model = loader.from_config(config, dtype=dtype or torch.float32)
    layout = _layout(file, model)
    _make_buffers(file, model, device)
    with progress_bar("Loading", sum(tensor.nbytes for tensor in file.tensors.values()), "B") as bar:
        filler, clearing = _Filler(file, model, device, dtype, backend, bar.update), ThreadPoolExecutor(1)
        for name, tensors in layout.items():
            filler.place(name, tensors)
        try:
            for blocks in filler.blocks():
                clearing.submit(blocks.packed.numpy().ravel()[:: mmap.PAGESIZE].fill, 0)
            yield model
        finally:
            clearing.shutdown(cancel_futures=True)
        filler.read()


def _layout(file: GgufFile, model: Any) -> Layout:
    layout: Layout = {}
    for name, layer in model.named_modules():
        shapes = {key: tuple(weight.shape) for key, weight in layer.named_parameters(recurse=False)}
        if not shapes:
            continue
        base = stored_name(file.architecture, name)
        base = "token_embd" if base == "output" and "output.weight" not in file.tensors else base
        stored = {key: f"{base}.{key}" for key in ("weight", "bias")}
        if is_experts(layer):
            experts, width, inner = shapes["down_proj"]
            shapes = {"gate": (experts, inner, width), "up": (experts, inner, width), "down": (experts, width, inner)}
            stored = {key: f"{base}_{key}_exps.weight" for key in shapes}
        elif type(layer) in (nn.Linear, Conv1D):  # only the tensors say whether it has a bias
            shapes = {"weight": shapes["weight"][::-1] if type(layer) is Conv1D else shapes["weight"]}
            shapes |= {"bias": shapes["weight"][:1]} if stored["bias"] in file.tensors else {}
        for key, shape in shapes.items():
            if stored[key] not in file.tensors:
                raise ValueError(f"it lacks the tensor {stored[key]!r}")
            if (found := file.tensors[stored[key]].shape) != shape:
                raise ValueError(
                    f"the tensor {stored[key]!r} has the shape {found}, but the model's sizes need {shape}"
                )
        layout[name] = {key: file.tensors[stored[key]] for key in shapes}
    used = {tensor.name for tensors in layout.values() for tensor in tensors.values()}
    for name in file.tensors:
        if name not in used and name.removesuffix(".weight") not in _NO_WEIGHTS:
            raise ValueError(f"a {file.architecture!r} model has no place for its tensor {name!r}")
    return layout


class _Filler:
    """``place`` gives a module its memory, and ``read`` fills all of it on several threads."""

    def __init__(
        self,
        file: GgufFile,
        model: Any,
        device: torch.device,
        dtype: torch.dtype | None,
        backend: str,
        advance: Callable[[int], object],
    ) -> None:
        self._file, self._model, self._device, self._dtype, self._backend = file, model, device, dtype, backend
        self._advance, self._arena = advance, Arena()
        self._reads: list[tuple[int, Callable[[], object]]] = []  # each with its bytes
        self._held: dict[StoredTensor, Any] = {}  # so that a tied weight is held once

    def place(self, name: str, tensors: dict[str, StoredTensor]) -> None:
        layer = self._model.get_submodule(name)
        if is_experts(layer):
            self._place_experts(name, layer, **tensors)
            return
        # Positions and T5's biases are tables too, but the kernels and the families read those as tensors.
        in_blocks = type(layer) in (nn.Linear, Conv1D) or tensors["weight"].name == "token_embd.weight"
        weight = self._matrix(tensors["weight"]) if in_blocks else self._parameter(tensors["weight"])
        bias = self._parameter(tensors["bias"]) if "bias" in tensors else None
        if hasattr(layer, "bias"):
            layer.bias = bias
        if not isinstance(weight, Blocks):
            layer.weight = nn.Parameter(weight.data.T) if type(layer) is Conv1D else weight
        elif isinstance(layer, nn.Embedding):
            self._swap(name, QuantizedEmbedding(weight, layer))
        else:
            matmul = BlockWeights((weight,), (None if bias is None else bias.data,))
            self._swap(name, QuantizedLinear(matmul, layer))

    def blocks(self) -> list[Blocks]:
        return [held for held in self._held.values() if isinstance(held, Blocks)]

    def read(self) -> None:
        """A GPU's copies go on the caller's stream. The largest go first, so that the threads end together."""
        reads = [read for _, read in sorted(self._reads, key=lambda pair: -pair[0])]
        if self._device.type != "cpu":
            for read in reads:
                read()
            return
        inference = torch.is_inference_mode_enabled()  # each thread has its own mode

        def run(read: Callable[[], object]) -> None:
            with torch.inference_mode(inference):
                read()

        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
            list(pool.map(run, reads))

    def _place_experts(self, name: str, layer: Any, gate: StoredTensor, up: StoredTensor, down: StoredTensor) -> None:
        numbers = range(gate.shape[0])
        if not self._dtype and any(stack.kind not in FLOAT_TYPES for stack in (gate, up, down)):
            experts = [[self._matmul(stack.expert(number)) for stack in (gate, up, down)] for number in numbers]
            self._swap(name, QuantizedExperts([(merged(one[:2]), one[2]) for one in experts], layer.act_fn))
            return
        stored = FLOAT_TYPES.get(gate.kind) if gate.kind == up.kind == down.kind else torch.float32
        ups, downs = (
            torch.empty(weight.shape, dtype=self._dtype or stored, device=self._device)
            for weight in (layer.gate_up_proj, layer.down_proj)
        )
        for number in numbers:
            for stack, out in zip((gate, up, down), (*ups[number].chunk(2), downs[number]), strict=True):
                self._reads.append((out.nbytes, functools.partial(self._reader(stack.expert(number)).fill, out)))
        layer.gate_up_proj, layer.down_proj = nn.Parameter(ups), nn.Parameter(downs)

    def _matmul(self, stored: StoredTensor) -> Matmul:
        weight = self._matrix(stored)
        return BlockWeights((weight,), (None,)) if isinstance(weight, Blocks) else FloatWeights((weight.data,), (None,))

    def _matrix(self, stored: StoredTensor) -> Blocks | nn.Parameter:
        if self._dtype or stored.kind in FLOAT_TYPES:
            return self._parameter(stored)
        if stored not in self._held:
            reader = self._reader(stored)
            blocks = self._held[stored] = Blocks.empty(reader.kept_as, stored.shape[0], stored.shape[1], self._arena)
            self._reads.append((stored.nbytes, functools.partial(reader.fill_blocks, blocks, self._backend)))
        return self._held[stored]

    def _parameter(self, stored: StoredTensor) -> nn.Parameter:
        if stored not in self._held:
            dtype = self._dtype or (FLOAT_TYPES.get(stored.kind) if len(stored.shape) > 1 else None) or torch.float32
            out = torch.empty(stored.shape, dtype=dtype, device=self._device)
            self._held[stored] = nn.Parameter(out)
            # Gemma's norms add 1 to their weight, and a file has the sum.
            adds_one = self._file.architecture.startswith("gemma") and stored.name.endswith("norm.weight")
            fill = functools.partial(_fill_less_one, self._reader(stored)) if adds_one else self._reader(stored).fill
            self._reads.append((stored.nbytes, functools.partial(fill, out)))
        return self._held[stored]

    def _reader(self, stored: StoredTensor) -> TensorReader:
        paired = self._file.architecture in _PAIRED_ROTATION and stored.name.split(".")[-2] in ("attn_q", "attn_k")
        return TensorReader(stored, self._advance, self._model.config.head_dim if paired else None)

    def _swap(self, name: str, layer: QuantizedLayer) -> None:
        layer.backend = self._backend
        self._model.set_submodule(name, layer)


def _fill_less_one(reader: TensorReader, out: Tensor) -> None:
    exact = torch.empty(out.shape, dtype=torch.float32)
    reader.fill(exact)
    out[:] = exact - 1


def _make_buffers(file: GgufFile, model: Any, device: torch.device) -> None:
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "scalar_embed_scale"):
            layer.embed_scale = torch.tensor(layer.scalar_embed_scale, dtype=torch.float32, device=device)
        elif name.endswith("rotary_emb"):
            rotary = type(layer)(layer.config)
            if stored := file.tensors.get("rope_freqs.weight"):  # Llama 3's scaling, as a factor for each frequency
                if stored.shape != rotary.inv_freq.shape:
                    raise ValueError(f"the tensor {stored.name!r} has the shape {stored.shape}, which fits no head")
                TensorReader(stored, int).fill(factors := torch.empty(stored.shape, dtype=torch.float32))
                rotary.inv_freq = rotary.original_inv_freq = rotary.inv_freq / factors
            model.set_submodule(name, rotary.to(device))
