"""Advance the constraints of many hypotheses at once. Shapes: R requests, H hypotheses each, C clauses, S spellings."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_kernels import AT_END, NEVER, TrieMatch, ban_mask, trie_match

from ..errors import ConstraintError
from ..tensors import each, exact, take
from .compiled import Constraints
from .symbols import is_boundary
from .tables import Walker, build_tables, empty_bans


class MatchState(NamedTuple):
    """Everything that the constraints know of each hypothesis. It holds no history, so forking is indexing."""

    nodes: Tensor  # [R, H, walkers] int32
    carry: Tensor  # [R, H] int32: a character that is not yet whole
    seen: Tensor  # [R, H, flags] bool: matches that no later token can undo
    met: Tensor  # [R, H, C] bool: the clauses that would hold if the output ended here
    progress: Tensor  # [R, H, S] int16: tokens written of each spelling that is under way
    opening: Tensor  # [R, H] bool: the next word needs no leading space

    def select(self, hypotheses: Tensor) -> "MatchState":
        """Fork, drop or reorder: ``hypotheses`` is [R, new H]."""
        return take(self, hypotheses)


class Match(NamedTuple):
    """The outcome of a token for each candidate. All but the state are [R, H x tokens]."""

    state: MatchState
    allowed: Tensor  # it breaks no constraint
    can_end: Tensor  # ending here would break none either, though clauses may be unmet
    satisfied: Tensor  # it can end, and every clause is met
    stopped: Tensor  # it ends the output with a stop string
    need: Tensor  # tokens that it takes to meet the other clauses, one after another
    partial: Tensor  # the largest share written of a phrase that is still wanted
    guided: Tensor  # the token starts or continues such a phrase


class Matcher:
    """The compiled constraints of one or more requests, on a device."""

    def __init__(
        self,
        constraints: Constraints | Sequence[Constraints],
        device: torch.device | str = "cpu",
        *,
        backend: str = "auto",
        _size: Callable[[int], int] = exact,
    ) -> None:
        batch = [constraints] if isinstance(constraints, Constraints) else list(constraints)
        if len({(id(request._vocabulary), request._reading) for request in batch}) != 1:
            raise ConstraintError("a matcher needs one or more constraints with the same tokenizer and ignore_case")
        self._device, self._backend = torch.device(device), backend
        self._vocabulary = batch[0]._vocabulary
        self._strict = not all(request._free for request in batch)  # free text may be broken UTF-8, as elsewhere
        self._tables = build_tables(batch, _size, self._device)
        self._no_bans = each(lambda x: x.to(device), empty_bans(len(batch), batch[0]._reading))

    @property
    def _walkers(self) -> list[Walker]:
        tables = self._tables
        return [walker for walker in (*tables.bans, tables.formula, tables.stop) if walker]

    def start(self, prompts: Sequence[Sequence[int]]) -> MatchState:
        """One hypothesis for each request. Of a prompt's token ids only the last character matters."""
        tables, device = self._tables, self._device
        chars = [self._vocabulary.last_character(list(prompt[-4:])) for prompt in prompts]
        nodes = torch.zeros(len(chars), 1, len(self._walkers), dtype=torch.int32, device=device)
        for index, walker in enumerate(self._walkers):
            sides = [[int(not char or is_boundary(char, walker.reading))] for char in chars]
            nodes[..., index] = walker.starts.gather(1, torch.tensor(sides, device=device))
        opens = [self._vocabulary.opens_word(list(prompt[-4:])) for prompt in prompts]
        seen = tables.padding.new_zeros(len(chars), 1, sum(tables.negates.shape[1:]))
        progress = torch.zeros_like(tables.spellings.length[:, None], dtype=torch.int16)
        opening = torch.tensor(opens, device=device)[:, None]
        return MatchState(nodes, nodes.new_zeros(len(chars), 1), seen, self._met(seen), progress, opening)

    def guides(self, state: MatchState) -> Tensor:
        """[R, H, n]: the tokens that start or continue a wanted phrase, each once, filled up with -1."""
        tokens = torch.cat(self._next_tokens(state), 2).sort(dim=2, descending=True).values
        repeated = torch.nn.functional.pad(tokens[..., 1:] == tokens[..., :-1], (1, 0))
        return tokens.masked_fill_(repeated, -1).topk(min(self._tables.guides, tokens.shape[2])).values

    def banned(self, state: MatchState, tokens: Tensor | None = None) -> Tensor:
        """Which of ``tokens`` [R, H, n], or of the whole vocabulary, complete a banned phrase or break the UTF-8."""
        masks = []
        for index, walker in enumerate(self._tables.bans or [self._no_bans]):
            node = state.nodes[..., index] if self._tables.bans else torch.zeros_like(state.carry)
            if tokens is None:
                text = self._vocabulary.text(walker.reading, self._device)
                masks.append(ban_mask(walker.trie, text, node.flatten(), state.carry.flatten(), backend=self._backend))
            else:
                walk = self._walk(walker, node, state.carry, tokens)
                masks.append((walk.first[..., 0] != NEVER) | walk.broken)
        for mask in masks[1:]:
            masks[0] |= mask
        return masks[0].view(*state.carry.shape, -1)

    def advance(self, state: MatchState, tokens: Tensor, *, _track: bool = True, _patient: bool = False) -> Match:
        """Follow each hypothesis by each of its ``tokens`` [R, H, n]. The result has H x n hypotheses."""
        tables, (requests, hypotheses, width) = self._tables, tokens.shape
        walks = [self._walk(w, state.nodes[..., i], state.carry, tokens) for i, w in enumerate(self._walkers)]
        nothing = torch.zeros(requests, hypotheses * width, dtype=torch.bool, device=self._device)
        carry = walks[0].carry if walks else nothing.int()
        dead = walks[0].broken if self._strict else nothing
        pending = nothing  # a breach that one more letter would undo
        for walk in walks[: len(tables.bans)]:
            dead, pending = dead | (walk.first[..., 0] < AT_END), pending | (walk.first[..., 0] == AT_END)

        seen = state.seen.repeat_interleave(width, 1)
        met = tables.padding[:, None].expand(-1, hypotheses * width, -1)
        if tables.formula:
            first = walks[len(tables.bans)].first.masked_fill_(seen, -1)
            seen, met = first < AT_END, self._met(first <= AT_END)
            breach = self._breach(first, seen, met)
            if breach is not None:
                dead, pending = dead | (breach < AT_END), pending | (breach == AT_END)

        need = torch.where(met, 0, tables.cost[:, None]).sum(2)
        progress, partial, guided = state.progress[:, :1, :0].expand(-1, met.shape[1], -1), nothing.float(), nothing
        if _track:
            progress, guided = self._progress(state, tokens, met)
            spellings = tables.spellings
            partial = (progress / spellings.length.clamp(min=1)[:, None]).amax(2)
            # A spelling under way replaces its clause's shortest one, if what is left of it is shorter still.
            saved = (tables.cost.gather(1, spellings.clause) - spellings.length).int()[:, None] + progress
            saved = (saved * (progress > 0)).amax(2).clamp_(min=0)
            need = need - saved
        can_end = ~(dead | pending)
        if self._strict:
            can_end &= carry == 0
            need = need + (carry & 3) * (saved == 0 if _track else 1)
        satisfied = can_end & met.all(2)
        hit_stop = walks[-1].first[..., 0] < AT_END if tables.stop else nothing
        # A required phrase may pass through a banned word ("cat" in "catapult") or a stop string ("St. Louis").
        excused = ~nothing if _patient else nothing  # a patient caller looks further ahead by itself
        if _track and pending is not nothing:
            excused = tables.spellings.inside.gather(2, progress.long().mT).any(1)
        allowed = ~dead & (~pending | excused) & (~hit_stop | satisfied | guided)
        nodes = torch.stack([walk.node for walk in walks], 2) if walks else carry.new_zeros(*carry.shape, 0)
        after = MatchState(nodes, carry, seen, met, progress, nothing)
        return Match(after, allowed, can_end, satisfied, hit_stop & satisfied, need, partial, guided)

    def _walk(self, walker: Walker, node: Tensor, carry: Tensor, tokens: Tensor) -> TrieMatch:
        """[R, H] states by [R, H, n] tokens, as [R, H x n]."""
        text = self._vocabulary.text(walker.reading, self._device)
        walk = trie_match(
            walker.trie, text, node.flatten(), carry.flatten(), tokens.flatten(0, 1), backend=self._backend
        )
        return each(lambda x: x.view(len(tokens), -1, *x.shape[2:]), walk)

    def _met(self, flags: Tensor) -> Tensor:
        tables = self._tables
        clauses, negations = tables.negates.shape[1:]
        met = flags[..., :clauses] | tables.padding[:, None]
        if negations:
            met |= (~flags[..., clauses:]).float() @ tables.negates.float().mT > 0
        return met

    def _breach(self, first: Tensor, seen: Tensor, met: Tensor) -> Tensor | None:
        """[R, H]: below AT_END if the formula is lost for good, AT_END if it would be at a boundary, else NEVER."""
        tables, breach = self._tables, None
        if tables.negates.shape[2]:
            lost = (tables.cost > tables.spellings.tokens.shape[2])[:, None]  # it has no phrase to be met by
            breach = torch.where((lost & ~self._met(seen)).any(2), 0, torch.where((lost & ~met).any(2), AT_END, NEVER))
        if tables.follows is not None:
            at = first[..., : met.shape[2]]
            early = torch.where(tables.follows[:, None] & (at >= 0) & (at <= at.roll(1, 2)), at, NEVER).amin(2)
            breach = early if breach is None else torch.minimum(breach, early)
        return breach

    def _wanted(self, met: Tensor) -> Tensor:
        """[R, H, S]: the spellings of the unmet clauses whose turn it is."""
        tables, wanted = self._tables, ~met
        if tables.follows is not None:
            wanted &= met.roll(1, 2) | ~tables.follows[:, None]
        spellings = tables.spellings
        return (
            wanted.gather(2, spellings.clause[:, None].expand(-1, met.shape[1], -1)) & (spellings.length > 0)[:, None]
        )

    def _next_tokens(self, state: MatchState) -> tuple[Tensor, Tensor]:
        """[R, H, S] each: the token that would start a wanted spelling, and the one that would continue it; or -1."""
        spellings = self._tables.spellings
        usable = self._wanted(state.met) & (state.opening[..., None] | ~spellings.opening[:, None])
        following = spellings.tokens.gather(2, state.progress.long().mT).mT
        return torch.where(usable, spellings.tokens[:, None, :, 0], -1), torch.where(state.progress > 0, following, -1)

    def _progress(self, state: MatchState, tokens: Tensor, met: Tensor) -> tuple[Tensor, Tensor]:
        """Each candidate's progress [R, H x n, S], and whether its token is a guide."""
        starts, continues = (part.int()[:, :, None] for part in self._next_tokens(state))
        tokens = tokens.int()[..., None]
        progress = torch.maximum((tokens == continues) * (state.progress + 1)[:, :, None], tokens == starts)
        progress = progress.flatten(1, 2)
        unfinished = progress < self._tables.spellings.length.short()[:, None]
        return progress * (unfinished & self._wanted(met)), progress.amax(2) > 0
