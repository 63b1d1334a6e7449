"""The header of a GGUF file, checked against the file's size, and its tensors' bytes.

The gguf package's reader makes two arrays for each token, which takes seconds, and trusts every size that it reads.
The format: https://github.com/ggml-org/ggml/blob/master/docs/gguf.md
"""

import math
import mmap
import os
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from neurologic_kernels.block_types import BLOCK_TYPES

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_TYPE_NAMES = {
    0: "F32",
    1: "F16",
    30: "BF16",
    2: "Q4_0",
    6: "Q5_0",
    8: "Q8_0",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    20: "IQ4_NL",
}
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_ITEMS = 1 << 22  # of an array, and of the keys and the tensors
_MAX_HEADER = 1 << 28  # bytes. The largest vocabularies take a tenth of that.
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_REQUIRED: Any = object()


class StoredTensor(NamedTuple):
    name: str
    path: str
    offset: int
    shape: tuple[int, ...]  # in torch's order
    kind: str
    row_bytes: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def read(self, first: int, out: Tensor) -> Tensor:
        """Fills ``out`` [rows, row_bytes] uint8, from the row ``first`` on."""
        with open(self.path, "rb") as file:
            file.seek(self.offset + first * self.row_bytes)
            if file.readinto(out.numpy().data) != out.numel():
                raise ValueError(f"the file is cut short in the tensor {self.name!r}")
        return out

    def rows(self, first: int, count: int) -> "StoredTensor":
        """Of a matrix."""
        return self._replace(offset=self.offset + first * self.row_bytes, shape=(count, self.shape[-1]))

    def expert(self, number: int) -> "StoredTensor":
        """One matrix of a stack."""
        return self.rows(number * self.shape[1], self.shape[1])


class GgufFile:
    """All parts of a split file together. ``find`` gives the path of a part by its name."""

    def __init__(self, name: str, find: Callable[[str], str]) -> None:
        parts = int(found[2]) if (found := _PART.search(name)) else 0
        self.path = find(_PART.sub(f"-00001-of-{parts:05}.gguf", name))
        self.metadata, self.tensors = _read_header(self.path)
        if (stated := self.metadata.get("split.count") or 1) != (parts or 1):
            raise ValueError(f"it has {stated} parts, whose names must end as in -00001-of-{stated:05}.gguf")
        for number in range(2, parts + 1):
            metadata, tensors = _read_header(path := find(_PART.sub(f"-{number:05}-of-{parts:05}.gguf", name)))
            if metadata.get("split.no") != number - 1 or not self.tensors.keys().isdisjoint(tensors):
                raise ValueError(f"{os.path.basename(path)} is not part {number} of this model")
            self.tensors |= tensors
        self.architecture: str = self.get("general.architecture", str)

    @property
    def quantized(self) -> bool:
        return any(tensor.kind not in FLOAT_TYPES for tensor in self.tensors.values())

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        value = self.metadata.get(key, default)
        if value is _REQUIRED:
            raise ValueError(f"it lacks the key {key!r}")
        if key in self.metadata and not isinstance(value, kind):
            raise ValueError(f"its key {key!r} has a value of the wrong type: {value!r:.40}")
        return value


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.at = data, 0

    def take(self, size: int) -> bytes:
        self._move(self.at + size)
        return self._data[self.at - size : self.at]

    def _move(self, to: int) -> None:
        if to > len(self._data):
            raise ValueError("the file is cut short in its header, or a size there is impossible")
        if to > _MAX_HEADER:
            raise ValueError(f"its header has an impossible size, over {_MAX_HEADER >> 20} MiB")
        self.at = to

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str) -> int:
        if (count := self.number("Q")) > _MAX_ITEMS:
            raise ValueError(f"it has an impossible number of {what}: {count:,}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode()

    def strings(self, count: int) -> list[str]:
        """``string``, three times as fast, for a vocabulary."""
        data, at, strings, limit = self._data, self.at, [], min(len(self._data), _MAX_HEADER)
        for _ in range(count):
            start = at + 8
            at = start + int.from_bytes(data[at:start], "little")
            if at > limit:
                break
            strings.append(data[start:at].decode())
        self._move(at)
        return strings

    def value(self, kind: int, key: str) -> Any:
        if kind == _STRING:
            return self.string()
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _ARRAY:
            kind, count = self.number("I"), self.count(f"items in {key!r}")
            if kind == _STRING:
                return self.strings(count)
            if kind in _NUMBERS:
                dtype = np.dtype(f"<{_NUMBERS[kind]}")
                return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        raise ValueError(f"its key {key!r} has a value of the unknown type {kind}")


def _read_header(path: str) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    with open(path, "rb") as file:
        if (magic := file.read(4)) != b"GGUF":
            raise ValueError(f"it is no GGUF file: it begins with {magic!r}" if magic else "the file is empty")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            cursor, size = _Cursor(data), len(data)
            cursor.take(4)
            if (version := cursor.number("I")) not in (2, 3):
                raise ValueError(f"its GGUF version is {version}, but only little-endian versions 2 and 3 can be read")
            tensor_count, metadata = cursor.count("tensors"), dict[str, Any]()
            for _ in range(cursor.count("keys")):
                key = cursor.string()
                metadata[key] = cursor.value(cursor.number("I"), key)
            listed = [_tensor(cursor, path) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is impossible: {alignment!r:.40}")
    start = end = -(-cursor.at // alignment) * alignment
    tensors: dict[str, StoredTensor] = {}
    for tensor in sorted(listed, key=lambda tensor: tensor.offset):
        if start + tensor.offset < end or tensor.name in tensors:
            raise ValueError(f"the tensor {tensor.name!r} overlaps another, or has its name")
        end = start + tensor.offset + tensor.nbytes
        if end > size:
            raise ValueError(
                f"the file is cut short, or a size is impossible: {os.path.basename(path)} has {size:,} bytes, "
                f"and the tensor {tensor.name!r} would end at {end:,}"
            )
        tensors[tensor.name] = tensor._replace(offset=start + tensor.offset)
    return metadata, tensors


def _tensor(cursor: _Cursor, path: str) -> StoredTensor:
    name, dimensions = cursor.string(), cursor.number("I")
    if not 1 <= dimensions <= 4:
        raise ValueError(f"the tensor {name!r:.80} has an impossible number of dimensions: {dimensions}")
    shape = tuple(reversed([cursor.number("Q") for _ in range(dimensions)]))
    kind, inputs, size = _layout(cursor.number("I"), name)
    if 0 in shape or shape[-1] % inputs:
        raise ValueError(f"the tensor {name!r} has a shape that is impossible in {kind}: {shape}")
    return StoredTensor(name, path, cursor.number("Q"), shape, kind, shape[-1] // inputs * size)


def _layout(number: int, name: str) -> tuple[str, int, int]:
    """A type's name, and the weights and bytes of its block."""
    kind = _TYPE_NAMES.get(number)
    if kind in FLOAT_TYPES:
        return kind, 1, FLOAT_TYPES[kind].itemsize
    if kind in BLOCK_TYPES:
        return kind, *BLOCK_TYPES[kind][:2]
    import gguf  # only here, since it can take a second

    if number not in set(gguf.GGMLQuantizationType):
        raise ValueError(f"the tensor {name!r} has the unknown type {number}")
    other = gguf.GGMLQuantizationType(number)
    inputs, size = gguf.GGML_QUANT_SIZES[other]
    try:
        gguf.dequantize(np.zeros((1, size), np.uint8), other)
    except NotImplementedError:
        raise ValueError(f"the tensor {name!r} has the type {other.name}, which cannot be dequantized") from None
    return other.name, inputs, size
