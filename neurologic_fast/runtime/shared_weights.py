"""A second module tree over the caller's weights, so that nothing of the caller's model is ever changed."""

import copy
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from ..errors import ModelError
from .precision import Widening, own_forward

_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")  # of PEFT's layers
_SAMPLED = 32  # values of each weight


def shared_weight_copy(model: Any, attention: str) -> Any:
    """The same modules in evaluation mode, sharing weights and hooks, with ``attention`` outside the encoder."""
    configs: dict[int, Any] = {}
    encoder = model.get_encoder() if model.config.is_encoder_decoder else None

    def copied(module: nn.Module, name: str, stock: bool) -> nn.Module:
        stock = stock or module is encoder
        if own_forward(module) and list(module.children()):  # it is bound to the original, and would go round us
            raise ModelError(f"the forward method of {name} has been replaced, as offloading does; load a plain model")
        new = object.__new__(type(module))
        children = {key: child and copied(child, f"{name}.{key}", stock) for key, child in module._modules.items()}  # noqa: SLF001
        vars(new).update(vars(module), training=False, _compiled_call_impl=None, _modules=children)
        if isinstance(widening := vars(new).get("forward"), Widening):
            new.forward = Widening(widening.func, new)
        config = vars(module).get("config")
        if config is not None and not stock:
            if id(config) not in configs:
                configs[id(config)] = own = copy.deepcopy(config)
                own.output_attentions = own.output_hidden_states = False
                own._attn_implementation = attention  # noqa: SLF001
            new.config = configs[id(config)]
        if type(new) is NewGELUActivation and "forward" not in vars(new):  # eight kernels as written
            new.forward = functools.partial(nn.functional.gelu, approximate="tanh")
        return new

    return copied(model, type(model).__name__, False)


def fingerprint(model: Any) -> list[Any]:
    """Changes when a copy of ``model`` or its prefix cache has gone stale.

    That is after a move, a cast, a new module, a training step, or a change of a PEFT adapter.
    """
    marks: list[Any] = []
    waiting, samples = [model], defaultdict[Any, list[Tensor]](list)
    with torch.no_grad():
        for module in waiting:  # torch's own walks take several times as long, and every request pays for this one
            fields = vars(module)
            waiting += [child for child in fields["_modules"].values() if child is not None]
            marks += id(module), id(fields.get("forward"))
            if "_active_adapter" in fields or "_disable_adapters" in fields:
                marks.append(repr([fields.get(name) for name in _ADAPTER_STATE]))
            for p in fields["_parameters"].values():
                if p is not None:
                    marks += p.data_ptr(), p.dtype, 0 if p.is_inference() else p._version  # noqa: SLF001
                if type(p) is nn.Parameter:  # a quantized subclass may have no plain values
                    samples[p.dtype, p.device].append(_sample(p))
        # Writing through .data leaves the version as it was.
        return marks + [torch.cat(some).cpu().view(torch.uint8).numpy().tobytes() for some in samples.values()]


def _sample(weight: Tensor) -> Tensor:
    """A few values from all over it. The step is odd, so that they lie in many columns."""
    if not weight.is_contiguous():
        return weight[(slice(None, None, 127),) * weight.dim()].flatten()
    step = weight.numel() // _SAMPLED | 1
    return weight.as_strided((weight.numel() // step,), (step,))


class EmbeddingWatch:
    """A fingerprint's samples miss a change to one row through ``.data``, which is how a token gets a new vector."""

    def __init__(self, model: Any) -> None:
        weight = getattr(model.get_input_embeddings(), "weight", None)
        self._weight = weight if type(weight) is nn.Parameter and weight.is_floating_point() else None
        self._sums = None if self._weight is None else _row_sums(self._weight)

    def changed(self, tokens: Sequence[int]) -> bool:
        """Whether the row of one of them has, since it last said so."""
        if self._weight is None or self._sums is None:
            return False
        rows = sorted(set(tokens))
        if torch.equal(_row_sums(self._weight.data[rows]), self._sums[rows]):
            return False
        self._sums = _row_sums(self._weight)
        return True


def _row_sums(weight: Tensor) -> Tensor:
    """[rows, 2]: the sum of each row's bits, exact in any order, and its first value, since signs can cancel."""
    kind = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()]
    bits = weight.data.view(kind)
    return torch.stack([bits.sum(1, dtype=kind), bits[:, 0]], 1)


def hook_tables(model: nn.Module) -> list[dict[int, Any]]:
    """Where the hooks of its forward pass are registered, now and later."""
    everywhere = vars(torch.nn.modules.module)
    tables = [vars(layer)[name] for layer in model.modules() for name in ("_forward_hooks", "_forward_pre_hooks")]
    return [*tables, everywhere["_global_forward_hooks"], everywhere["_global_forward_pre_hooks"]]


def has_hooks(tables: list[dict[int, Any]]) -> bool:
    """Those with which transformers collects outputs do nothing here."""
    hooks = (hook for table in filter(None, tables) for hook in table.values())
    return any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)
