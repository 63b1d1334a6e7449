"""Each phase of the fused and the native step beside its torch reference, on the inputs that a search reaches."""

import copy
import dataclasses
import random
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from neurologic_fast import AtLeast, BanList, Decoder, Not, Pattern
from neurologic_fast.api.decoder import session_of
from neurologic_fast.common.tensors import leaves, tree_map, tree_where
from neurologic_fast.runtime.kv_pool import Held, KVPool, Prompt
from neurologic_fast.runtime.rows import Branches
from neurologic_fast.search import guess
from neurologic_fast.search.expand import Forward
from neurologic_fast.search.fused.common import dense
from neurologic_fast.search.fused.guess import scan_and_guess
from neurologic_fast.search.fused.step import FusedSearch
from neurologic_fast.search.lookahead import RolledOut, RolloutPlan
from neurologic_fast.search.native import NativeSearch
from neurologic_fast.search.noise import gumbel_rows
from neurologic_fast.search.state import EMPTY, Candidates, Expansion, Finished, State
from neurologic_fast.search.step import SearchStep
from neurologic_kernels.constants import GUESSES

from .synthetic import WORDS

_MANY = [f"{a} {b}" for a in WORDS[2:9] for b in WORDS[9:19]]
_PAPER = {"preset": "paper", "lookahead_steps": 3, "max_new_tokens": 5}
_NEAR = {"preset": "auto", "prompt": [{"role": "user", "content": "a dog"}], "stop": None}
CASES: dict[str, dict[str, Any]] = {
    "plain": {"include": [], "exclude": [], "stop": None, "no_repeat_ngram_size": 1, "length_penalty": 1.0},
    "default": {"include": [["red wine", "old stone"], "🦊"], "max_new_tokens": 10, "num_return_sequences": 2},
    "logic": {"include": ["dog", "red wine"], "ordered": True, "clauses": [[Not("a"), "man"], [Not("ha"), Not("ho")]]},
    "patterns": {"include": [Pattern("pe* wal*"), AtLeast(2, ["ha"])], "bias": {"old stone": 3.0, "the": -2.0}},
    "bans": {"exclude": [BanList(["e", "東"], whole_words=False), "ho"], "include": [], "no_repeat_ngram_size": 2},
    "sampled": {"do_sample": True, "top_k": 20, "top_p": 0.8, "temperature": 0.7, "max_candidates": 9},
    "penalty": {"repetition_penalty": 1.4, "min_new_tokens": 4, "early_stopping": "never"},
    "near a baseline": _NEAR,
    "sampled near a baseline": _NEAR | {"do_sample": True, "top_k": 5, "repetition_penalty": 1.3, "max_new_tokens": 4},
    "wide": {"include": _MANY, "exclude": "ha", "num_beams": 19, "tokens_per_beam": 70, "max_new_tokens": 2},
    "greedy": _PAPER,
    "soft": _PAPER | {"lookahead": "soft", "lookahead_score": "reward"},
    "free lookahead": _PAPER | {"include": [], "exclude": []},
}


class Compared(SearchStep):
    """It goes on with the reference's results. A compiler check, whose kernels do not run, replaces ``same``."""

    @staticmethod
    def same(phase: str, ours: Any, theirs: Any, where: Tensor | None = None) -> None:
        if where is not None:
            ours = tree_where(where, ours, theirs)
        for at, (one, other) in enumerate(zip(leaves(ours), leaves(theirs), strict=True)):
            limit = 1e-3 * other.is_floating_point()
            torch.testing.assert_close(one, other, atol=limit, rtol=limit, msg=f"{phase}, tensor {at}: {{}}".format)

    @property
    def _fused(self) -> SearchStep:
        return FusedSearch(*(getattr(self, field.name) for field in dataclasses.fields(self)))

    def expand(self, state: State, forward: Forward) -> Expansion:
        chunks = [(rows, logits.clone()) for rows, logits in forward.logits]
        ours = self._fused.expand(state, forward._replace(logits=iter(chunks)))
        theirs = dense(super().expand(state, forward._replace(logits=iter(chunks))))
        self.same("expand", (ours.wanted, ours.faulty), (theirs.wanted, theirs.faulty))
        # The reference leaves out the columns that are empty in every beam.
        n = min(ours.tokens.shape[2], theirs.tokens.shape[2]) - (self.layout.forced_end is not None)
        a, b = (tree_map(lambda x: x[..., :n], (one.tokens, one.scores, one.logprobs)) for one in (ours, theirs))
        self.same("expand", a, b, (a[1] > -torch.inf) | (b[1] > -torch.inf))
        self.same("expand", *((one.scores > -torch.inf).sum(2) for one in (ours, theirs)))
        return theirs

    def match(self, state: State, expansion: Expansion) -> tuple[Candidates, Tensor]:
        theirs = dense(super().match(state, expansion))
        self.same("match", self._fused.match(state, expansion), theirs)
        return theirs

    def roll_out(self, plan: RolloutPlan) -> RolledOut:
        with self.runner.pool.scratch():
            ours = self._fused.roll_out(plan)
        theirs = super().roll_out(plan)
        self.same("rollouts", ours[:2], theirs[:2])
        for one, other in zip(ours.starts, theirs.starts, strict=False):
            self.same("rollouts", one, other)
        self.same("rollouts", ours.trail, theirs.trail, (ours.trail.slots >= 0) | (theirs.trail.slots >= 0))
        return theirs

    def finish(self, state: State, candidates: Candidates, rank: Tensor) -> Finished:
        ours, theirs = self._fused.finish(state, candidates, rank), super().finish(state, candidates, rank)
        self.same("finish", ours, theirs, (ours.unmet < EMPTY) | (theirs.unmet < EMPTY))
        return theirs

    def select(self, candidates: Candidates, rank: Tensor) -> Tensor:
        theirs = super().select(candidates, rank)
        self.same("select", self._fused.select(candidates, rank), theirs)
        return theirs

    def fork(self, *parts: Any) -> State:  # type: ignore[override]
        theirs = dense(super().fork(*parts))
        self.same("fork", self._fused.fork(*parts), theirs)
        return theirs


class ComparedNatively(Compared):
    @property
    def _fused(self) -> SearchStep:
        matcher = copy.copy(self.matcher)
        matcher.is_native = True
        return NativeSearch(self.layout, self.settings, self.special, matcher, self.plugins, self.runner)


def compare_step(model: Any, tokenizer: Any, name: str, backend: str = "triton", **options: Any) -> None:
    """Two requests of other lengths share the steps."""
    decoder = Decoder(model, tokenizer, "torch")
    session_of(decoder).engine.stepper.search_class = Compared if backend == "triton" else ComparedNatively
    given: dict[str, Any] = {
        "prompt": "the man the",
        "include": ["red wine", "dog"],
        "exclude": "cat",
        "stop": ".",
        "preset": "fast",
    }
    given |= {"num_beams": 3, "max_new_tokens": 7, "seed": 1} | CASES[name] | options
    with mock.patch.object(tokenizer, "chat_template", "{{ messages[0].content }}"):
        decoder.generate_batch([{}, {"prompt": "a (", "include": ["ho"] * bool(given["include"])}], **given)


def compare_guess(device: torch.device, dtype: torch.dtype, vocab: int = 4200, rows: int = 7) -> None:
    """The scan for the one-pass strategy: plain, and then with a mask for each row, sampling and a penalty."""
    rng = np.random.default_rng(0)
    logits = torch.from_numpy(rng.normal(0, 3, (rows, vocab))).to(device, dtype)
    blocked, likely = (
        torch.from_numpy(rng.random((rows, vocab)) < 0.3).to(device),
        logits.topk(30).indices.cpu().numpy(),
    )
    pick = rng.permuted(np.hstack([likely, likely, rng.integers(-1, vocab, (rows, 90))]), axis=1)
    seen = rng.permuted(np.hstack([likely[:, ::2], rng.integers(-1, vocab, (rows, 600))]), axis=1)
    for plain in (True, False):
        counts = [np.resize(some, rows) for some in ([0, 1, 2, 150, 140], [1] if plain else [20, 1, 5])]
        settings = [np.resize(some, rows).astype(np.float32) for some in ([1, 0.7, 3], [np.inf, 0.8], [1.3, 1])]
        columns = [pick, *counts, rng.integers(0, 1 << 20, rows), *settings, seen[:, : 0 if plain else None]]
        inputs, gumbel = guess.Inputs(*guess.upload_together(columns, device)), gumbel_rows(vocab, device)
        given = logits, 20, blocked[0] if plain else blocked, inputs, None if plain else gumbel
        results = scan_and_guess(*given), guess.scan_and_guess(*given)
        parts = [(guesses, *packed.split([GUESSES, 1, 20, 20 + pick.shape[1]], 1)) for guesses, packed in results]
        ours, theirs = ((a, b.long(), lse.isfinite(), ids.long(), rest) for a, b, lse, ids, rest in parts)
        Compared.same("guess", ours, theirs)


def compare_pool(model: Any, tokenizer: Any, rows: int = 37, depth: int = 67, backend: str = "triton") -> None:
    family, rng, results = session_of(Decoder(model, tokenizer, "torch")).model, random.Random(0), []

    def below(high: int, *shape: int) -> Tensor:
        return torch.tensor(rng.choices(range(high), k=torch.Size(shape).numel()), device=family.device).view(shape)

    branches, active = Branches(below(2, rows), below(2500, rows, depth), below(depth, rows)), below(3, rows) > 0
    known, inputs = below(2500, rows) * below(2, rows) - 1, (below(99, rows), below(9, rows, 4).to(family.dtype))
    for name in (backend, "torch"):
        pool = KVPool(family, name)
        pool.placement = pool.reserve({0: Prompt((1, 2), ()), 1: Prompt((3,), (4, 5, 6))}, 2500 + 2 * rows)
        pool.retain(Held(branches.path, branches.length, active), Held(known[:, None], None, ~active))
        passes = (
            pool.extend(branches, active, inputs[0], rows - 1),
            pool.extend(branches, active, inputs[1], rows, known),
        )
        results.append((passes, pool.used, pool.fitting(active[: rows // 3 * 3].view(-1, 3), rows // 3)))
    Compared.same("pool", results[0], results[1])
