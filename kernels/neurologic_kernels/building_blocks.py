"""The pieces from which neurologic_fast builds its fused step. They need triton, and may change with that package."""

from ._triton.common import Scratch, absent, block, carve, kernel, launch, rows_a_program
from ._triton.embedding import embed_into
from ._triton.penalty import Repeats, scan_penalized
from ._triton.scan import (
    Closed,
    Tiles,
    count_tiles,
    empty_scan,
    in_order,
    merge_into,
    merged,
    normaliser,
    own_rows,
    pop,
    scan_into,
    scan_tiles,
)  # fmt: skip
from ._triton.select import CANDIDATE_BLOCKS, candidate_block, column_of, empty_selection, select_into, sort_key
from ._triton.trie import AT_END, NEVER, join, walk

__all__ = [
    "AT_END", "CANDIDATE_BLOCKS", "NEVER", "Closed", "Repeats", "Scratch", "Tiles", "absent", "block",
    "candidate_block", "carve", "column_of", "count_tiles", "embed_into", "empty_scan", "empty_selection", "in_order",
    "join", "kernel", "launch", "merge_into", "merged", "normaliser", "own_rows", "pop", "rows_a_program", "scan_into",
    "scan_penalized", "scan_tiles", "select_into", "sort_key", "walk",
]  # fmt: skip
