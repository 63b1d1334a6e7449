"""The pieces from which neurologic_fast builds its fused step. They need triton, and may change with that package."""

from ._triton.common import Scratch, block, carve, kernel, launch, rows_a_program
from ._triton.embedding import embed_into
from ._triton.scan import MOST_POPS, Closed, empty_scan, merged, own_rows, pop, scan_into, scan_tiles
from ._triton.select import candidate_block, column_of, empty_selection, select_into, sort_key
from ._triton.trie import AT_END, NEVER, join, walk

__all__ = [
    "AT_END", "MOST_POPS", "NEVER", "Closed", "Scratch", "block", "candidate_block", "carve",
    "column_of", "embed_into", "empty_scan", "empty_selection", "join", "kernel", "launch", "merged", "own_rows", "pop",
    "rows_a_program", "scan_into", "scan_tiles", "select_into", "sort_key", "walk",
]  # fmt: skip
