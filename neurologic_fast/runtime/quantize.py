"""Rounds a model's weights to 8 or 4 bits for the native kernels, one layer at a time."""

import ctypes
import functools
import mmap
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from neurologic_kernels.block_types import BLOCK_TYPES
from neurologic_kernels.blocks import Arena, Blocks
from neurologic_kernels.linear import BlockWeights, FloatWeights, Matmul, layers_of, quantized
from neurologic_kernels.rounding import to_blocks

from ..common.progress import progress_bar
from ..errors import ModelError
from .int8 import run_probe
from .matmuls import is_linear, merged_groups, weight_of
from .precision import expert_weights, is_lookup, is_plain_experts, widen
from .quantized_layers import QuantizedEmbedding, QuantizedExperts, QuantizedLayer, QuantizedLinear
from .shared_weights import shared_weight_copy

# "int4" mixes types as llama.cpp's Q4_K_M does (llama-quant.cpp), and so takes the same memory.
_SENSITIVE = re.compile(r"\.(v_proj|v|down_proj|mlp\.c_proj|fc2|wo|dense_4h_to_h|experts)$")
_FUSED_QKV = re.compile(r"\.(qkv_proj|c_attn|query_key_value)$")
_NARROW = {"Q4_K": "Q5_0", "Q5_K": "Q8_0", "Q6_K": "Q8_0"}  # where a width is no multiple of 256


def quantized_layers(model: Any, mode: str, apart: str | None) -> dict[str, QuantizedLayer]:
    """By name, the layers that can stand in for those of ``model``, which is not changed."""
    return _Quantizer(model, mode, apart, in_place=False).run()


def quantize_in_place(model: Any, mode: str, apart: str | None) -> None:
    """For a model that is ours. Each original is given up as soon as it is rounded, so they never add up."""
    _Quantizer(model, mode, apart, in_place=True).run()


class _Quantizer:
    """One pass over a fixed run of tokens. Each layer is rounded when it first sees its inputs."""

    def __init__(self, model: Any, mode: str, apart: str | None, in_place: bool) -> None:
        self._model, self._mode, self._apart, self._in_place = model, mode, apart, in_place
        self._copy = shared_weight_copy(model, "eager")
        widen(self._copy)
        self._names = {layer: name for name, layer in self._copy.named_modules()}
        self._head, self._depth = self._copy.get_output_embeddings(), model.config.get_text_config().num_hidden_layers
        self._arena, self._done = Arena(), dict[str, QuantizedLayer]()
        self._owners = defaultdict[int, set[nn.Module]](set)  # of each weight's memory
        for layer in self._names:
            for weight in layer.parameters(recurse=False):
                self._owners[weight.data_ptr()].add(layer)

    @torch.no_grad()
    def run(self) -> dict[str, QuantizedLayer]:
        for group in merged_groups(self._copy, filter(is_linear, self._names), self._apart):
            for layer in group:
                layer.forward = functools.partial(self._first_call, group, layer)
        total = sum(weight.numel() for weight in self._model.parameters())
        with progress_bar(f"Rounding to {self._mode}", total, " weights") as self._bar:
            for layer in filter(is_plain_experts, self._names):
                self._round_experts(layer)
            run_probe(self._copy)
            if not self._done:
                kind = type(self._model).__name__
                raise ModelError(f"quantize={self._mode!r} finds no plain linear layer in {kind}")
            if self._in_place:
                self._round_embedding()
        for layer in self._names:  # these cycles would keep the checkpoint mapped until a collection
            vars(layer).pop("forward", None)
        return self._done

    def _first_call(self, group: Sequence[Any], called: Any, x: Tensor) -> Tensor:
        samples = x.flatten(0, -2)[1:].float().nan_to_num(0.0, 0.0, 0.0)  # a text's first token is unlike all others
        biases = tuple(None if layer.bias is None else layer.bias.detach() for layer in group)
        floats = FloatWeights(tuple(weight_of(layer).contiguous() for layer in group), biases)
        matmul: Matmul
        if self._mode == "int8" or x.shape[-1] % 32:
            matmul = quantized(floats, *_evened(samples, floats), self._arena)
        else:
            squares = samples.square().mean(0)
            importance = 1 + squares / (squares.median() + 1e-20)  # so few tokens say little of a usual channel
            parts = zip(group, floats.weights, strict=True)
            matmul = BlockWeights(tuple(self._blocks(*part, importance.clamp(max=1e4)) for part in parts), biases)
        for layer, own in zip(group, layers_of(matmul), strict=True):
            self._replace(layer, QuantizedLinear(own, layer))
        return called.forward(x)

    def _round_experts(self, layer: Any) -> None:
        def rounded(number: int) -> tuple[list[Matmul], Matmul]:
            parts = zip(expert_weights(layer, number), ("Q4_K" if self._mode == "int4" else None, None), strict=True)
            up, down = (
                BlockWeights((self._blocks(layer, weight, kind=kind),), (bias,)) for (weight, bias), kind in parts
            )
            return [up], down

        if not any(weight.shape[1] % 32 for weight, _ in expert_weights(layer, 0)):
            experts = list(map(rounded, range(len(layer.gate_up_proj))))
            activation, like = (None, layer) if layer.is_transposed else (layer.act_fn, None)
            self._replace(layer, QuantizedExperts(experts, activation, like))

    def _round_embedding(self) -> None:
        embedding = self._copy.get_input_embeddings()
        if not is_lookup(embedding):
            return
        owners, head = self._owners[embedding.weight.data_ptr()], self._done.get(self._names[self._head])
        if isinstance(head, QuantizedLinear) and self._head.weight.data_ptr() == embedding.weight.data_ptr():
            table: Any = head.weight
        elif not embedding.weight.shape[1] % 32:
            table = self._blocks(embedding, embedding.weight)
        else:
            return
        for layer in list(filter(is_lookup, owners)):
            self._replace(layer, QuantizedEmbedding(table, layer))

    def _blocks(self, layer: Any, weight: Tensor, importance: Tensor | None = None, kind: str | None = None) -> Blocks:
        kind = kind or self._kind(layer)
        kind = _NARROW[kind] if weight.shape[1] % BLOCK_TYPES[kind].inputs else kind
        try:
            return to_blocks(weight.detach(), kind, importance, self._arena)
        except ValueError as error:
            raise ModelError(f"cannot quantize {self._names[layer]}: {error}") from error

    def _kind(self, layer: Any) -> str:
        name, depth = self._names[layer], self._depth
        if self._mode == "int8":
            return "Q8_0"
        at = int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else 0
        more_bits = at < depth // 8 or at >= 7 * depth // 8 or (at - depth // 8) % 3 == 2
        if layer is self._head or (more_bits and _SENSITIVE.search(name)):
            return "Q6_K"
        return "Q5_K" if _FUSED_QKV.search(name) else "Q4_K"

    def _replace(self, layer: Any, new: QuantizedLayer) -> None:
        name = self._names[layer]
        self._done[name], layer.forward = new, new.forward
        if self._in_place:
            self._model.set_submodule(name, new)
        for weight in layer.parameters(recurse=False):
            owners = self._owners[weight.data_ptr()]
            owners.discard(layer)
            if not owners and weight.dim() > 1:
                self._bar.update(weight.numel())
                if self._in_place:
                    _give_up(weight)


def _evened(samples: Tensor, matmul: FloatWeights) -> tuple[Tensor, Tensor]:
    """A few input channels are far larger than the others, whatever the text, and would leave those no precision.

    So each channel's mean moves into the bias, and part of its spread into the weights (SmoothQuant, Xiao et al. 2023).
    """
    mean = samples.mean(0)
    spread = (samples - mean).abs().mean(0)
    weights = torch.cat([weight[:: max(1, len(weight) // 256)] for weight in matmul.weights]).float().abs().mean(0)
    return mean, (weights.clamp(min=weights.mean() / 100 + 1e-9) / spread.clamp(min=spread.median() + 1e-9)).sqrt()


def _give_up(weight: Tensor) -> None:
    """Its values are lost. A checkpoint is mapped as one piece, so deleting a tensor would free none of its pages."""
    if weight.is_contiguous() or weight.mT.is_contiguous():
        start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        size = max(0, weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
