"""What more rows cost in a pass. A few wait for the weights to come from memory, and many for the arithmetic."""

from typing import NamedTuple

from .families import Family
from .recurrent_states import RECENT


class RowCost(NamedTuple):
    """In passes of one row."""

    free: float  # the rows whose arithmetic takes as long as reading the weights
    chain: float  # for having any rows that see each other
    max_guesses: int
    tile: int = 1  # rows that the kernels multiply together. A part of a tile costs over its share.

    def of(self, rows: int) -> float:
        paid = rows + (-rows % self.tile / 2 if rows > self.tile else 0)
        return float((1 + (paid / self.free) ** 4) ** 0.25) + 0.01 * paid


def row_cost(model: Family, graphs: bool) -> RowCost:
    """The CPU's figures are fitted to passes of SmolLM2 on two Zen 3 cores."""
    if graphs:  # a chain takes a second attention kernel, and makes the device wait for the host
        cost = RowCost(128, 0.4, 31)
    elif model.device.type != "cpu":
        cost = RowCost(128, 0.05, 31)
    else:
        cost = RowCost(2.6 if model.weight_bits < 7 else 3.9 if model.weight_bits < 12 else 4.5, 0.03, 15, tile=4)
    return cost._replace(max_guesses=RECENT - 1) if model.state_width else cost
