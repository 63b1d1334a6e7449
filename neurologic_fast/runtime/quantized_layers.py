"""Modules that hold quantized weights in place of a model's own. A state dict has their weights in float32."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from neurologic_kernels.blocks import QuantizedMatrix
from neurologic_kernels.linear import Matmul, linear, outputs_of


class QuantizedLayer(nn.Module):
    backend = "auto"

    def widened(self) -> dict[str, Tensor]:
        """The parameters of the layer that it stands for."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor.contiguous() for name, tensor in self.widened().items()})


class QuantizedLinear(QuantizedLayer):
    def __init__(self, matmul: Matmul, like: Any) -> None:
        """``like`` is the layer that it stands for. GPT-2's have their weight as [inputs, outputs]."""
        super().__init__()
        self.matmul, self.transposed = matmul, type(like) is Conv1D
        self.weight: Any = matmul.weights[0]
        self.bias = None if like.bias is None else like.bias.detach().float()  # the matmul's may have more in it
        self.out_features, self.in_features = self.weight.shape

    def forward(self, x: Tensor) -> Tensor:
        return multiply(self.matmul, self.backend, x).to(x.dtype)

    def widened(self) -> dict[str, Tensor]:
        weight = _widened(self.matmul)
        return {"weight": weight.T if self.transposed else weight} | ({} if self.bias is None else {"bias": self.bias})


class QuantizedEmbedding(QuantizedLayer):
    def __init__(self, weight: QuantizedMatrix, like: Any) -> None:
        super().__init__()
        self.weight, (self.num_embeddings, self.embedding_dim) = weight, weight.shape
        self.embed_scale = float(getattr(like, "scalar_embed_scale", getattr(like, "embed_scale", 1)))
        self.register_buffer("computes_like", torch.zeros(0, dtype=torch.float32), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        vectors = self.weight.read(ids.flatten(), backend=self.backend).view(*ids.shape, self.embedding_dim)
        return (vectors * self.embed_scale).to(self.get_buffer("computes_like").dtype)

    def widened(self) -> dict[str, Tensor]:
        return {"weight": self.weight[:]}


class QuantizedExperts(QuantizedLayer):
    """Each expert has its gate and up projections, in one or two matmuls, and its down projection.

    ``like`` is the layer that it stands for, if that has biases and joins gate and up in its own way, as gpt-oss does.
    """

    def __init__(self, experts: Sequence[tuple[Sequence[Matmul], Matmul]], activation: Any, like: Any = None) -> None:
        super().__init__()
        self.experts, self.act_fn, self._own_gate = experts, activation, None
        if like is not None:  # without its weights
            bare = object.__new__(type(like))
            vars(bare).update(vars(like), _parameters={})
            self._own_gate = bare._apply_gate

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return mix_experts(self._expert, hidden_states, top_k_index, top_k_weights)

    def _expert(self, number: int, x: Tensor) -> Tensor:
        ups, down = self.experts[number]
        both = multiply_all(ups, self.backend, x)
        gate, up = both.chunk(2, 1)
        hidden = self._own_gate(both) if self._own_gate else self.act_fn(gate) * up
        return multiply(down, self.backend, hidden).to(x.dtype)

    def widened(self) -> dict[str, Tensor]:
        ups = torch.stack([torch.cat([_widened(one) for one in ups]) for ups, _ in self.experts])
        downs = torch.stack([_widened(down) for _, down in self.experts])
        if not self._own_gate:
            return {"gate_up_proj": ups, "down_proj": downs}
        biases: list[Any] = [
            [ups[0].biases[0] for ups, _ in self.experts],
            [down.biases[0] for _, down in self.experts],
        ]
        names = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"
        return dict(zip(names, (ups.mT, downs.mT, *map(torch.stack, biases)), strict=True))


def multiply(matmul: Matmul, backend: str, x: Tensor) -> Tensor:
    """[..., inputs] -> [..., outputs] float32"""
    return linear(x.reshape(-1, x.shape[-1]).float(), matmul, backend=backend).view(*x.shape[:-1], outputs_of(matmul))


def multiply_all(matmuls: Sequence[Matmul], backend: str, x: Tensor) -> Tensor:
    """With their outputs side by side."""
    parts = [multiply(matmul, backend, x) for matmul in matmuls]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def mix_experts(
    expert: Callable[[int, Tensor], Tensor], hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """[rows, dim], through the experts [rows, k] that were chosen for each."""
    out = torch.zeros_like(hidden_states)
    for number in top_k_index.unique().tolist():
        rows, places = (top_k_index == number).nonzero().unbind(1)
        out.index_add_(0, rows, expert(number, hidden_states[rows]) * top_k_weights[rows, places, None])
    return out


def _widened(matmul: Matmul) -> Tensor:
    return torch.cat([weight[:].float() for weight in matmul.weights])
