"""Small helpers for tuples of tensors, in which all search state is kept."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Tree = TypeVar("Tree")


def leaves(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple):
        for part in tree:
            yield from leaves(part)


def each(function: Callable[..., Tensor], tree: Tree, *others: Tree) -> Tree:
    """Apply ``function`` to the tensors that stand in the same place of nested (named) tuples."""
    if isinstance(tree, Tensor):
        return function(tree, *others)  # type: ignore[return-value]
    if not isinstance(tree, tuple):
        return tree
    parts = [each(function, *same) for same in zip(tree, *others, strict=True)]
    return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)  # type: ignore[return-value]


def assign(target: Tree, source: Tree) -> None:
    """Overwrite in place, so that a CUDA graph finds its state at the same addresses."""
    for old, new in zip(leaves(target), leaves(source), strict=True):
        if old is not new:
            old.copy_(new)


def flat(tree: Tree) -> Tree:
    """[a, b, ...] -> [a * b, ...]"""
    return each(lambda x: x.flatten(0, 1), tree)


def rows_of(tree: Tree, rows: Tensor) -> Tree:
    return each(lambda x: x.index_select(0, rows), tree)


def take(tree: Tree, columns: Tensor) -> Tree:
    """From [requests, n, ...], each request's ``columns`` [requests, m]."""
    requests, n = next(leaves(tree)).shape[:2]
    rows = (columns + n * torch.arange(requests, device=columns.device)[:, None]).flatten()
    return each(lambda x: x.flatten(0, 1).index_select(0, rows).unflatten(0, columns.shape), tree)


def choose(mask: Tensor, new: Tree, old: Tree) -> Tree:
    """``new`` where ``mask`` holds and ``old`` elsewhere. The mask covers the leading dimensions."""
    return each(lambda a, b: torch.where(mask.view(*mask.shape, *[1] * (a.dim() - mask.dim())), a, b), new, old)


def padded(rows: Sequence[Sequence[Any]], width: int, fill: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows], dtype=dtype).view(len(rows), width)


def exact(size: int) -> int:
    return size


def bucket(size: int) -> int:
    """Round up to 2^n or 1.5 x 2^n, so that similar requests get the same shapes and share CUDA graphs."""
    power = 1 << max(size - 1, 0).bit_length()
    return size if size <= 2 else power * 3 // 4 if power * 3 // 4 >= size else power
