"""Ways to be faster that were measured for the default and lost. Each wraps one decode, for the frontier."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_fast.constraints.program import Program
from neurologic_fast.runtime.products import onednn_linear
from neurologic_fast.search.state import LookaheadResult

from .data import Item

Around = Callable[[Item], Any]


def parent_logits(weight: float) -> Around:
    """A lookahead for nothing: the best wanted first token, as the candidate's *parent* saw it."""

    def peek(*arguments: Any) -> LookaheadResult:
        *_, matcher, _, _, expansion, candidates, rank, _ = arguments
        starts = matcher.tables.spellings.tokens[:, None, None, :, 0]
        seen = torch.where(expansion.tokens[..., None] == starts, expansion.scores[..., None], -30.0).amax(2)
        wanted = matcher.wanted(candidates.match.state.met)
        best = torch.where(wanted, seen.repeat_interleave(expansion.tokens.shape[2], 1), -30.0).amax(2)
        return LookaheadResult(rank + weight * best * wanted.any(2))

    return lambda _: mock.patch("neurologic_fast.search.step.look_ahead", peek)


@contextlib.contextmanager
def _in_rollouts(decoder: Decoder, forwards: dict[Any, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Other forward methods for rollouts only, so that the beams' log-probabilities stay exact."""
    meter = session_of(decoder).meter
    with contextlib.ExitStack() as stack:
        for module, cheap in forwards.items():

            def forward(x: Tensor, cheap: Any = cheap, exact: Any = module.forward) -> Tensor:
                return cheap(x) if meter.clock.open[-2] in ("lookahead", "phrases") else exact(x)

            stack.enter_context(mock.patch.object(module, "forward", forward))
        yield


def shortlisted_vocabulary(decoder: Decoder, size: int) -> Around:
    """Rollouts see the first ``size`` tokens, which in BPE are the commonest, and those of the phrases."""
    head = session_of(decoder).model.module.get_output_embeddings()

    def around(item: Item) -> Any:
        spellings = Program(decoder.tokenizer, item.include).spellings
        ids = torch.tensor(
            sorted(
                {*range(min(size, len(head.weight))), *(token for spelling in spellings for token in spelling.tokens)}
            )
        )
        weight = head.weight.detach()[ids]

        def forward(x: Tensor) -> Tensor:
            return x.new_full((*x.shape[:-1], len(head.weight)), -30.0).index_copy_(-1, ids, _centred(weight, x))

        return _in_rollouts(decoder, {head: forward})

    return around


def _centred(weight: Tensor, x: Tensor) -> Tensor:
    logits = onednn_linear(weight, None, x)
    return logits - logits.amax(-1, keepdim=True)


def int8_rollouts(decoder: Decoder) -> Around:
    """Rollouts run on dynamically quantised weights, which take a quarter more memory."""
    forwards: dict[Any, Callable[[Tensor], Tensor]] = {}
    with warnings.catch_warnings(action="ignore"):  # torch has deprecated its quantised tensors
        for module in session_of(decoder).model.module.modules():
            if type(module) in (Conv1D, torch.nn.Linear):
                weight = (module.weight.T if type(module) is Conv1D else module.weight).detach().contiguous()
                scales, zeros = weight.abs().amax(1) / 127, torch.zeros(len(weight), dtype=torch.int64)
                packed = torch.ops.quantized.linear_prepack(
                    torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8), module.bias
                )
                forwards[module] = lambda x, packed=packed: torch.ops.quantized.linear_dynamic(x, packed, True)  # type: ignore[misc]
    return lambda _: _in_rollouts(decoder, forwards)


def stock_products(decoder: Decoder) -> Decoder:
    """A decoder on PyTorch's default matrix products."""
    with mock.patch("neurologic_fast.runtime.products.has_onednn", return_value=False):
        return Decoder(decoder.model, decoder.tokenizer)
