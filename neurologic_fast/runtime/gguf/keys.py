"""The keys of a GGUF file's architecture, checked as they are read."""

import math
from typing import Any

import numpy as np
import torch

from .file import FLOAT_TYPES, GgufFile, StoredTensor

_MAX_SIZE = 1 << 31


class Keys:
    def __init__(self, file: GgufFile) -> None:
        self.file = file

    def __contains__(self, key: str) -> bool:
        return f"{self.file.architecture}.{key}" in self.file.metadata

    def get(self, key: str, kind: Any, *default: Any) -> Any:
        return self.file.get(f"{self.file.architecture}.{key}", kind, *default)

    def size(self, key: str, *default: Any, maximum: int = _MAX_SIZE) -> Any:
        return self._positive(key, self.get(key, int, *default), maximum)

    def for_each(self, key: str, layers: int, *default: Any) -> list[int]:
        """One number may stand for all layers."""
        value = self.get(key, int | np.ndarray, *default)
        values = [value] * layers if isinstance(value, int) else value.astype(int).tolist()[:layers]
        if len(values) < layers or not 0 <= min(values) <= max(values) < _MAX_SIZE:
            raise ValueError(f"its key '{self.file.architecture}.{key}' has impossible values for {layers} layers")
        return values

    def first_size(self, key: str, *default: Any) -> int:
        """Where layers differ, that of the first which has one."""
        if not isinstance(self.get(key, int | np.ndarray, *default), np.ndarray):
            return self.size(key, *default)
        return self._positive(key, next(filter(None, self.for_each(key, self.layers())), 0), _MAX_SIZE)

    def real(self, key: str, *default: Any) -> Any:
        return self._positive(key, self.get(key, float, *default), math.inf)

    def layers(self, key: str = "block_count", *default: int) -> int:
        return self.size(key, *default, maximum=len(self.file.tensors) + 1)

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.file.tensors:
            raise ValueError(f"it lacks the tensor {name!r}")
        return self.file.tensors[name]

    def floats(self, name: str) -> list[float]:
        tensor = self.tensor(name)
        if tensor.kind not in FLOAT_TYPES or len(tensor.shape) > 1:
            raise ValueError(f"the tensor {name!r} is no list of numbers")
        row = torch.empty(1, tensor.row_bytes, dtype=torch.uint8)
        return tensor.read(0, row)[0].view(FLOAT_TYPES[tensor.kind]).tolist()

    def _positive(self, key: str, value: Any, maximum: float) -> Any:
        if key in self and not 0 < value < maximum:
            raise ValueError(f"its key '{self.file.architecture}.{key}' has an impossible value: {value}")
        return value
