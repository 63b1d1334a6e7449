"""Small helpers for tuples of tensors, in which all search state is kept."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Tree = TypeVar("Tree")
Widths = Mapping[str, int]  # the sizes of padded dimensions, by name


def leaves(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple):
        for part in tree:
            yield from leaves(part)


def tree_map(function: Callable[..., Any], tree: Tree, *others: Any) -> Tree:
    """Apply ``function`` to the tensors that stand in the same place of nested (named) tuples."""
    if isinstance(tree, Tensor):
        return function(tree, *others)
    if not isinstance(tree, tuple):
        return tree
    parts = [
        function(*same) if type(same[0]) is Tensor else tree_map(function, *same)
        for same in zip(tree, *others, strict=True)
    ]
    return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)  # type: ignore[return-value]


def tree_where(mask: Tensor, new: Tree, old: Tree) -> Tree:
    """``new`` where ``mask`` holds and ``old`` elsewhere. The mask covers the leading dimensions."""
    return tree_map(lambda a, b: torch.where(mask.view(*mask.shape, *[1] * (a.dim() - mask.dim())), a, b), new, old)


def tree_cat(trees: Sequence[Tree], dim: int = 0) -> Tree:
    return trees[0] if len(trees) == 1 else tree_map(lambda *parts: torch.cat(parts, dim), *trees)


def upload(tree: Tree, device: torch.device) -> Tree:
    """From the host, without waiting for the work that the device has queued."""
    return tree_map(lambda x: x.to(device, non_blocking=True), tree)


def flat(tree: Tree) -> Tree:
    """[a, b, ...] -> [a * b, ...]"""
    return tree_map(lambda x: x.flatten(0, 1), tree)


def unflat(tree: Tree, shape: Sequence[int]) -> Tree:
    """[a * b, ...] -> [a, b, ...]"""
    return tree_map(lambda x: x.unflatten(0, shape), tree)


def rows_of(tree: Tree, rows: Tensor) -> Tree:
    return tree_map(lambda x: x.index_select(0, rows), tree)


def one_row(tree: Tree, row: int) -> Tree:
    """As views of shape [1, ...]."""
    return tree_map(lambda x: x[row : row + 1], tree)


def scatter_rows(tree: Tree, rows: Tensor, total: int) -> Tree:
    """The reverse of ``rows_of``. The other rows are zero."""
    return tree_map(lambda x: x.new_zeros(total, *x.shape[1:]).index_copy_(0, rows, x), tree)


def take(tree: Tree, columns: Tensor) -> Tree:
    """From [requests, n, ...], each request's ``columns`` [requests, m]."""
    requests, n = next(leaves(tree)).shape[:2]
    rows = (columns + n * torch.arange(requests, device=columns.device)[:, None]).flatten()
    return tree_map(lambda x: x.flatten(0, 1).index_select(0, rows).unflatten(0, columns.shape), tree)


def padded(rows: Sequence[Sequence[Any]], width: int, fill: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows], dtype=dtype).view(len(rows), width)


def widest(widths: Iterable[Widths]) -> dict[str, int]:
    maximum: dict[str, int] = {}
    for some in widths:
        for name, width in some.items():
            maximum[name] = max(width, maximum.get(name, 0))
    return maximum


def pad(fill: Any = 0, *dims: str) -> Any:
    """For ``resize``: the names of a tensor's last dimensions, and what fills them up."""
    return fill, dims


def resize(tree: Tree, padding: Tree, widths: Widths) -> Tree:
    """Pad or crop each tensor to ``widths``. ``padding`` is a tree of the same form, with ``pad(...)`` as leaves."""

    def resized(x: Tensor, padding: tuple[Any, tuple[str, ...]]) -> Tensor:
        fill, dims = padding
        shape = (*x.shape[: x.dim() - len(dims)], *(widths[name] for name in dims))
        if shape == x.shape:
            return x
        shared, out = tuple(slice(min(pair)) for pair in zip(shape, x.shape, strict=True)), x.new_full(shape, fill)
        out[shared] = x[shared]
        return out

    return tree_map(resized, tree, padding)
