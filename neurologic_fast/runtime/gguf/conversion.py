"""Undoes what llama.cpp's converter does to a checkpoint's weights (its conversion/ folder)."""

import re
from typing import Any

from torch import Tensor

from .file import GgufFile, StoredTensor
from .names import DELTA_NETS
from .tensors import StoredWeight

Weights = dict[str, StoredWeight]
_PAIRED_ROTATION = ("llama", "smollm3")
_NORMS_ADD_ONE = ("gemma", "gemma2", "gemma3", *DELTA_NETS)  # a file has the sum
# Rotary factors are read apart, and T5's checkpoints have a bias that their model never uses.
_NO_WEIGHTS = ("rope_freqs", "rope_factors_long", "rope_factors_short", "dec.blk.0.cross_attn_rel_b")


def weights_of(file: GgufFile, config: Any) -> Weights:
    """By their names in a file, with the shapes and the order that transformers has."""
    architecture, weights = file.architecture, Weights()
    if rotated := [key for key in file.metadata if ".hadamard." in key]:
        raise ValueError(f"its weights are stored rotated ({rotated[0]!r:.60}), which is not supported")
    for name, tensor in file.tensors.items():
        if _is_used(file, config, name):
            paired = architecture in _PAIRED_ROTATION and re.search(r"\.attn_[qk]\.", name)
            adds_one = architecture in _NORMS_ADD_ONE and name.endswith("norm.weight") and "ssm_norm" not in name
            # The quantizer drops a first dimension of 1.
            tensor = tensor.rows(0, 1) if "gate_inp_shexp" in name and len(tensor.shape) == 1 else tensor
            weights[name] = StoredWeight(
                (tensor,), config.head_dim if paired else None, restore=_less_one if adds_one else None
            )
    for layer, kind in enumerate(config.layer_types if architecture in DELTA_NETS else ()):
        if kind == "linear_attention":
            _DeltaNet(weights, f"blk.{layer}.", config).restore(architecture)
    return weights


def _is_used(file: GgufFile, config: Any, name: str) -> bool:
    """Files have layers that guess tokens, and keys and values of their own for layers that share another's."""
    if not (found := re.match(r"blk\.(\d+)\.(\w+)", name)):
        return name.removesuffix(".weight") not in _NO_WEIGHTS
    layers, shared = config.num_hidden_layers, getattr(config, "num_kv_shared_layers", 0)
    if found[2] in ("attn_k", "attn_v", "attn_k_norm") and layers - shared <= int(found[1]) < layers:
        return False
    return not layers <= int(found[1]) < file.get(f"{file.architecture}.block_count", int)


class _DeltaNet:
    """One layer. A tensor that is missing or has a wrong size is left as it is, for the check of the layout to name."""

    def __init__(self, weights: Weights, prefix: str, config: Any) -> None:
        self._weights, self._prefix = weights, prefix
        self._key_heads, self._key_dim = config.linear_num_key_heads, config.linear_key_head_dim
        self._value_heads, self._value_dim = config.linear_num_value_heads, config.linear_value_head_dim
        self._keys, self._values = self._key_heads * self._key_dim, self._value_heads * self._value_dim

    def restore(self, architecture: str) -> None:
        self._split("attn_qkv_gate", attn_qkv=2 * self._keys + self._values, attn_gate=self._values)
        self._split("ssm_beta_alpha", ssm_beta=self._value_heads, ssm_alpha=self._value_heads)
        if decay := self._weights.get(f"{self._prefix}ssm_a"):
            self._weights[f"{self._prefix}ssm_a"] = decay._replace(restore=_log_of_negative)
        if architecture == "qwen3next":
            self._interleave_projections()
        elif self._value_heads != self._key_heads:
            self._group_value_heads()

    def _split(self, name: str, **sizes: int) -> None:
        if whole := self._take(name, sum(sizes.values())):
            first = 0
            for part, size in sizes.items():
                self._put(part, [whole.rows(first, size)])
                first += size

    def _interleave_projections(self) -> None:
        """Qwen3-Next has one matrix, with each key head's query, key, values and gates together."""
        qkv, gate = self._take("attn_qkv", 2 * self._keys + self._values), self._take("attn_gate", self._values)
        if qkv and gate:
            size, runs = self._values // self._key_heads, list[StoredTensor]()
            for head in range(self._key_heads):
                runs += [qkv.rows(first + head * self._key_dim, self._key_dim) for first in (0, self._keys)]
                runs += [qkv.rows(2 * self._keys + head * size, size), gate.rows(head * size, size)]
            self._put("ssm_in", runs)

    def _group_value_heads(self) -> None:
        """A file has the first value head of each key head, then the second of each, and so on."""
        heads = tuple(sorted(range(self._value_heads), key=lambda head: head % self._key_heads))
        for name, first, size in (
            ("attn_qkv", 2 * self._keys, self._value_dim),
            ("ssm_conv1d", 2 * self._keys, self._value_dim),
            ("attn_gate", 0, self._value_dim),
            ("ssm_alpha", 0, 1),
            ("ssm_beta", 0, 1),
        ):
            if whole := self._take(name, first + len(heads) * size):
                self._put(name, [whole.rows(0, first), *(whole.rows(first + head * size, size) for head in heads)])
        for name in ("ssm_a", "ssm_dt.bias", "ssm_out.weight"):
            if weight := self._weights.get(self._prefix + name):
                self._weights[self._prefix + name] = weight._replace(columns=heads)

    def _take(self, name: str, rows: int) -> StoredTensor | None:
        weight = self._weights.get(key := f"{self._prefix}{name}.weight")
        return self._weights.pop(key).parts[0] if weight and weight.shape[:-1] == (rows,) else None

    def _put(self, name: str, parts: list[StoredTensor]) -> None:
        self._weights[f"{self._prefix}{name}.weight"] = StoredWeight(tuple(parts))


def _less_one(values: Tensor) -> Tensor:
    return values - 1


def _log_of_negative(values: Tensor) -> Tensor:
    return (-values).log()
