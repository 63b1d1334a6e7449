"""A model's whole forward pass as a list of ops, which natively is one call."""

from collections.abc import Sequence

from torch import Tensor

from . import native
from .attention import Context
from .backend import use_native
from .layers import Op, Pass
from .recurrent import StateRows

# The columns of a pass's table, which has a row for each token. The path ends in the token's own slot.
PREFIX_START, PREFIX_LENGTH, SOURCE_START, SOURCE_LENGTH, LENGTH, POSITION, TOKEN, ZERO, PATH = range(9)


def contexts(table: Tensor, independent: bool = False, shares: bool = False) -> tuple[Context, Context, Tensor]:
    """What self-attention sees, what cross-attention sees, and the positions."""
    # Each column starts at a multiple of 16 bytes, or Triton would compile the attention again for an odd count.
    header, path = table.new_empty(PATH, len(table) + len(table) % 2)[:, : len(table)], table[:, PATH:]
    header.copy_(table[:, :PATH].T)
    own = Context(header[PREFIX_START], header[PREFIX_LENGTH], path, header[LENGTH], independent, shares)
    source = Context(header[SOURCE_START], header[SOURCE_LENGTH], path, header[ZERO], independent, shares)
    return own, source, header[POSITION]


class OpList:
    """It points into the ops' weights, and copies none. The columns from ``output`` on are its result."""

    def __init__(self, ops: Sequence[Op], output: int) -> None:
        self.ops, self._output = tuple(ops), output
        self._bound: object = None

    def __call__(
        self,
        table: Tensor,
        vectors: Tensor | None,
        pools: Sequence[Tensor],
        rotations: Sequence[Tensor],
        bias: Tensor | None,
        states: StateRows | None = None,
        *,
        backend: str = "auto",
    ) -> Tensor:
        """``layers.Pass`` describes the arguments."""
        if use_native(backend, table.device):
            self._bound = self._bound or native.kernels().bind_ops(self.ops, self._output)
            return native.kernels().run_ops(self._bound, table, vectors, pools, rotations, bias, states)
        width = max(part.stop for op in self.ops for part in op if isinstance(part, slice))
        (context, source, positions), activations = contexts(table), table.new_zeros(len(table), width).float()
        state = Pass(activations, table[:, TOKEN], vectors, positions, context, source, pools, rotations, bias, states)
        for op in self.ops:
            op.reference(state)
        return activations[:, self._output :]
