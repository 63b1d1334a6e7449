"""Faster matrix products for a model's linear layers: merged, padded, prepacked or in int8."""

import functools
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .int8 import HEAD_OUTLIERS, int8_matmul
from .precision import is_plain_experts, own_forward

Matmul = Callable[[Tensor], Tensor]
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("q", "k", "v"), ("gate_proj", "up_proj"), ("wi_0", "wi_1"))
_PACKED_BYTES = 1 << 30  # prepacking makes a second copy, so only a model up to this size gets it
_SMALLEST = 1 << 16  # weights. A smaller layer would not repay oneDNN's set-up.
_HEAD_MULTIPLE = 64


def is_linear(module: Any) -> bool:
    return type(module) in (nn.Linear, Conv1D) and not own_forward(module) and type(module.weight) is nn.Parameter


def weight_of(layer: Any) -> Tensor:
    """[out, in]"""
    return layer.weight.detach().T if type(layer) is Conv1D else layer.weight.detach()


def siblings(root: nn.Module, apart: str | None, fits: Callable[[Any], bool] = is_linear) -> Iterator[list[Any]]:
    """Linear layers that take the same input. Those of the modules named ``apart`` do not."""
    for path, parent in root.named_modules():
        for names in _SIBLINGS if path.rpartition(".")[2] != apart else ():
            layers: list[Any] = [getattr(parent, name, None) for name in names]
            if all(map(fits, layers)) and len({one.weight.shape[1] for one in layers}) == 1:
                yield layers


def merged_groups(
    body: nn.Module, layers: Iterable[Any], apart: str | None, fits: Callable[[Any], bool] = is_linear
) -> list[list[Any]]:
    """The siblings in ``body``, and each other one of ``layers`` alone."""
    merged = list(siblings(body, apart, fits))
    taken = {layer for group in merged for layer in group}
    return merged + [[layer] for layer in dict.fromkeys(layers) if layer not in taken]


def replace_forwards(group: Sequence[Any], matmul: Matmul) -> None:
    if len(group) == 1:
        group[0].forward = matmul
        return
    parts = _Merged(matmul, [layer.out_features for layer in group])
    for at, layer in enumerate(group):
        layer.forward = functools.partial(parts.part, at)


def lay_out(model: Any, native: bool) -> None:
    """For a model that is ours: store its weights so that their fastest products need no second copy."""
    large = _size(list(filter(is_linear, model.modules()))) > _PACKED_BYTES
    for layer in model.modules() if large or native else ():
        if type(layer) is Conv1D and (native or _suits_onednn(layer.weight)):
            layer.weight.data = layer.weight.data.T.contiguous().T
        if native and is_plain_experts(layer) and layer.is_transposed:
            for stack in (layer.gate_up_proj, layer.down_proj):
                stack.data = stack.data.mT.contiguous().mT
    for layers in siblings(model, None) if model.device.type == "cuda" else ():
        if _alike(layers):
            store_together(layers)


def store_together(layers: Sequence[Any]) -> None:
    parts = torch.cat([one.weight.data for one in layers]).split([len(one.weight) for one in layers])
    for layer, part in zip(layers, parts, strict=True):
        layer.weight.data = part


def speed_up(
    body: nn.Module, head: Any, apart: str | None, int8: Mapping[Any, Tensor] | None, opaque: bool
) -> list[Tensor]:
    """Give the layers of a shared-weight copy faster forward methods. Returns the weights that those have copied.

    ``int8`` has samples of their inputs, if they are to be quantized.
    ``opaque`` hides oneDNN's products from torch.compile, which cannot trace their packed weights.
    """
    # Layers that widen their weights keep doing so, unless they are quantized.
    layers = list(filter(is_linear, dict.fromkeys([*body.modules(), head])))
    layers = [layer for layer in layers if int8 or "forward" not in vars(layer)]
    groups = [group for group in merged_groups(body, layers, apart) if group[0] in layers]
    packs, copied = _size(layers) <= _PACKED_BYTES, []
    while groups:
        group = groups.pop()
        if not _alike(group):
            groups += [[layer] for layer in group]
            continue
        weights, onednn = list(map(weight_of, group)), _suits_onednn(group[0].weight)
        bias, matmul = _bias(group), None
        if int8 or (onednn and (packs or not weights[0].is_contiguous())):
            weight = torch.cat(weights) if len(group) > 1 else weights[0].contiguous()
            if int8:
                matmul = int8_matmul(weight.float(), bias, int8.get(group[0]), HEAD_OUTLIERS * (group == [head]))
            else:
                matmul = _packed_matmul(weight, bias)
            copied += weights
        elif (whole := _adjacent(weights)) is None:
            groups += [[layer] for layer in group]
        elif onednn:
            matmul = functools.partial(onednn_linear, whole, bias)
        elif group == [head] and whole.is_cuda and len(whole) % _HEAD_MULTIPLE:
            matmul = functools.partial(padded_linear, whole, bias)
        elif len(group) > 1:
            matmul = functools.partial(nn.functional.linear, weight=whole, bias=bias)
        if matmul:
            replace_forwards(group, torch.compiler.disable(matmul) if opaque and (onednn or int8) else matmul)
    return copied


class _Merged:
    """The first sibling to see an input computes for all."""

    def __init__(self, matmul: Matmul, sizes: list[int]) -> None:
        self._matmul, self._sizes = matmul, sizes
        self._input: Tensor | None = None
        self._parts: Sequence[Tensor] = ()

    def part(self, at: int, x: Tensor) -> Tensor:
        if not at or x is not self._input:
            self._input, self._parts = x, self._matmul(x).split(self._sizes, -1)
        part = self._parts[at]
        if at == len(self._sizes) - 1:
            self._input, self._parts = None, ()
        return part


def padded_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """cuBLAS has its fast kernels only for aligned sizes. Two products into padded rows need no padded weights."""
    if x.dtype != weight.dtype or torch.is_grad_enabled():
        return nn.functional.linear(x, weight, bias)
    rows, whole = x.flatten(0, -2), len(weight) // _HEAD_MULTIPLE * _HEAD_MULTIPLE
    out = rows.new_empty(len(rows), whole + _HEAD_MULTIPLE)[:, : len(weight)]
    for part in (slice(whole), slice(whole, None)):
        torch.mm(rows, weight[part].T, out=out[:, part])
    return (out if bias is None else out.add_(bias)).unflatten(0, x.shape[:-1])


def onednn_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.float(), weight, bias, "none", [], "")  # noqa: SLF001


def _packed_matmul(weight: Tensor, bias: Tensor | None) -> Matmul:
    return functools.partial(onednn_linear, torch.ops.mkldnn._reorder_linear_weight(weight, 16), bias)  # noqa: SLF001


def _bias(layers: Sequence[Any]) -> Tensor | None:
    if len(layers) == 1 or all(layer.bias is None for layer in layers):
        return None if layers[0].bias is None else layers[0].bias.detach()
    return torch.cat(
        [one.weight.new_zeros(len(one.weight)) if one.bias is None else one.bias.detach() for one in layers]
    )


def _adjacent(weights: list[Tensor]) -> Tensor | None:
    """The weights as one, if they lie end to end in one storage."""
    first, rows = weights[0], 0
    for one in weights if len(weights) > 1 else ():
        shared = one.untyped_storage().data_ptr() == first.untyped_storage().data_ptr() and one.is_contiguous()
        if not shared or one.storage_offset() != first.storage_offset() + rows * first.shape[1]:
            return None
        rows += len(one)
    return first.as_strided((rows or len(first), first.shape[1]), first.stride())


def _alike(layers: Sequence[Any]) -> bool:
    return len({layer.weight.dtype for layer in layers}) == 1


def _size(layers: Sequence[Any]) -> int:
    return sum(layer.weight.nbytes for layer in layers)


def _suits_onednn(weight: Tensor) -> bool:
    """oneDNN beats PyTorch's default product at the few rows of a decode."""
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST and has_onednn()


def has_onednn() -> bool:
    x86 = platform.machine() in ("x86_64", "AMD64")
    return x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise") and bool(torch.backends.mkldnn.enabled)
