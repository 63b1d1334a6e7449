"""Advance the constraints of many hypotheses at once. Shapes: R requests, H hypotheses each, C clauses, S spellings."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from neurologic_kernels import AT_END, NEVER, TokenText, Trie, TrieMatch, ban_mask, native
from neurologic_kernels.backend import use_native
from neurologic_kernels.constants import BANS, FORMULA, REPEAT_BIAS, STOP
from neurologic_kernels.trie import BEFORE, trie_count

from ..common.tensors import pad, take, tree_map, upload, widest
from .arena import ConstraintArena
from .program import STOP_NORMALIZATION, Program
from .spellings import OFFERED
from .symbols import left_context
from .tables import UNREACHABLE, Tables, build_tables
from .vocabulary import ENDING, OPENER

_LONG_BANS = STOP + 1  # from here on, each long ban list has a column of BatchState.nodes


class Dfa(NamedTuple):
    """The automata that play one part in each request, as one table."""

    trie: Trie
    text: TokenText  # the vocabulary as they read it


class BatchState(NamedTuple):
    """Everything that the constraints know of each hypothesis. It holds no history, so forking is indexing."""

    nodes: Tensor  # [R, H, automata] int32
    carry: Tensor  # [R, H] int32: a character that is not yet whole
    seen: Tensor  # [R, H, flags] int16: occurrences that no later token can undo, up to the flag's goal
    met: Tensor  # [R, H, C] bool: the clauses that would hold if the output ended here
    progress: Tensor  # [R, H, S] int16: tokens written of each spelling that is under way
    opening: Tensor  # [R, H] bool: the next word needs no leading space
    earned: Tensor  # [R, H]: the bias of the whole phrases so far
    credit: Tensor  # [R, H]: an advance on that of a phrase under way, by the share that is written

    def select(self, hypotheses: Tensor) -> "BatchState":
        """Fork, drop or reorder: ``hypotheses`` is [R, new H]."""
        return take(self, hypotheses)


class Match(NamedTuple):
    """The outcome of a token for each candidate. All but the state are [R, H x tokens]."""

    state: BatchState
    allowed: Tensor  # it breaks no constraint
    can_end: Tensor  # ending here would break none either, though clauses may be unmet
    satisfied: Tensor  # it can end, and every clause is met
    stopped: Tensor  # it ends the output with a stop string
    need: Tensor  # tokens that it takes to meet the other clauses, one after another
    partial: Tensor  # the largest share written of a phrase that is still wanted
    guided: Tensor  # the token starts or continues such a phrase


class NextTokens(NamedTuple):
    """[R, H, S]: the token that would start each wanted spelling, and the one that would continue it; or -1."""

    starts: Tensor
    continues: Tensor


class _Parts(NamedTuple):
    """What kernels/native/matcher.h reads of a matcher."""

    tables: Tables
    automata: list[tuple[int, Dfa]]  # with their columns
    token_edges: Tensor
    kinds: Tensor | None
    ordered: bool
    strict: bool
    opens_anywhere: bool


MATCH_PADDING = BatchState(
    pad(), pad(), pad(0, "flags"), pad(True, "clauses"), pad(0, "spellings"), pad(), pad(), pad()
)


class BatchMatcher:
    """Matches ``programs``, which are in ``arena`` and share a vocabulary and a normalization."""

    def __init__(self, programs: Sequence[Program], tables: Tables, arena: ConstraintArena, backend: str) -> None:
        self.programs, self.tables, self.vocabulary = programs, tables, programs[0].vocabulary
        self._arena, self._backend = arena, backend
        self._widths = widest(program.widths for program in programs)
        self._long_bans = list(dict.fromkeys(bans for program in programs for bans in program.long_bans))
        self._ordered = any(program.ordered > 1 for program in programs)
        self._strict = not all(program.unconstrained for program in programs)  # else the UTF-8 may break, as elsewhere
        self.ban_columns = [BANS] * any(program.ban_automaton for program in programs)
        self.ban_columns += range(_LONG_BANS, _LONG_BANS + len(self._long_bans))
        self.has_formula = any(program.automaton for program in programs)
        self.biased = any(program.bias for program in programs)
        self._gaps = any(spelling.gaps for program in programs for spelling in program.spellings)
        self.max_constraint_tokens = min(self._widths["constraint_tokens"], 2 * self._widths["spellings"])
        self.has_stop = any(program.stop_automaton for program in programs)
        self._columns = [*self.ban_columns, *[FORMULA] * self.has_formula, *[STOP] * self.has_stop]
        self.is_native = use_native(backend, arena.device)

    @classmethod
    def of(cls, programs: Sequence[Program], device: torch.device | None = None, backend: str | None = None) -> Self:
        """With an arena of its own, by default on the host, and there native if that is built."""
        backend = backend or ("native" if native.kernels() else "torch")
        arena = ConstraintArena(device or torch.device("cpu"))
        arena.add(programs)
        tables = build_tables(programs, widest(program.widths for program in programs))
        return cls(programs, upload(tables, arena.device), arena, backend)

    def for_others(self, programs: Sequence[Program], tables: Tables) -> Self:
        """They are in the same arena."""
        return type(self)(programs, tables, self._arena, self._backend)

    @functools.cached_property
    def native(self) -> object:
        """It holds the arena's tables as they are now. Their rows stay valid for as long as the programs do."""
        opens, columns = self.programs[0].opens_anywhere, self._columns
        kinds = self.vocabulary.kinds(self._arena.device) if opens or self._gaps else None
        automata = [(column, self.dfa(column)) for column in columns]
        edges = self.vocabulary.edges
        return native.kernels().bind_matcher(
            _Parts(self.tables, automata, edges, kinds, self._ordered, self._strict, opens)
        )

    def start(self, prompts: Sequence[Sequence[int]]) -> BatchState:
        """One hypothesis for each request. Of a prompt's token ids only the last character matters."""
        tails = [list(prompt[-4:]) for prompt in prompts]
        starts = [self._start_nodes(program, tail) for program, tail in zip(self.programs, tails, strict=False)]
        opens = [self.vocabulary.opens_word(tail) for tail in tails]
        on_host = torch.tensor(starts, dtype=torch.int32)[:, None], torch.tensor(opens)[:, None]
        nodes, opening = upload(on_host, self._arena.device)
        seen = opening.new_zeros(len(tails), 1, self._widths["flags"], dtype=torch.int16)
        progress = torch.zeros_like(self.tables.spellings.length[:, None], dtype=torch.int16)
        carry = nodes.new_zeros(len(tails), 1)
        return BatchState(nodes, carry, seen, self._met(seen), progress, opening, carry.float(), carry.float())

    def wanted(self, met: Tensor) -> Tensor:
        """[R, H, S]: the spellings of the unmet clauses whose turn it is, and of the phrases with a bias."""
        spellings, wanted = self.tables.spellings, ~met
        if self._ordered:
            wanted &= met.roll(1, 2) | ~self.tables.follows[:, None]
        if met.shape[2] > OFFERED:  # or a step would cost the square of the clauses
            wanted &= wanted.cumsum(2) <= OFFERED
        wanted = wanted.gather(2, spellings.clause[:, None].expand(-1, met.shape[1], -1))
        return (wanted | (spellings.weight > 0)[:, None] if self.biased else wanted) & (spellings.length > 0)[:, None]

    def next_tokens(self, state: BatchState) -> NextTokens:
        spellings = self.tables.spellings
        usable = self.wanted(state.met) & (state.opening[..., None] | ~spellings.opening[:, None])
        following = spellings.tokens.gather(2, state.progress.long().mT).mT
        starts = torch.where(usable, spellings.tokens[:, None, :, 0], -1)
        return NextTokens(starts, torch.where(state.progress > 0, following, -1))

    def constraint_tokens(self, following: NextTokens) -> Tensor:
        """[R, H, n]: the tokens that start or continue a wanted phrase, each once, filled up with -1."""
        starts = following.starts
        starts = starts.masked_fill(~self.tables.spellings.offered[:, None], -1) if self.biased else starts
        tokens = torch.cat([starts, following.continues], 2).sort(dim=2, descending=True).values
        repeated = torch.nn.functional.pad(tokens[..., 1:] == tokens[..., :-1], (1, 0))
        return tokens.masked_fill_(repeated, -1).topk(self.max_constraint_tokens).values

    def banned(self, state: BatchState, tokens: Tensor | None = None) -> Tensor:
        """Which of ``tokens`` [R, H, n], or of the whole vocabulary, complete a banned phrase or break the UTF-8."""
        masks = []
        for column in self.ban_columns or [BANS]:  # without bans, its sink still finds broken UTF-8
            node = state.nodes[..., column]
            if tokens is None:
                trie, text = self.dfa(column)
                masks.append(ban_mask(trie, text, node.flatten(), state.carry.flatten(), backend=self._backend))
            else:
                walk = self.walk(column, node, state.carry, tokens)
                masks.append((walk.first[..., 0] != NEVER) | walk.broken)
        for mask in masks[1:]:
            masks[0] |= mask
        return masks[0].view(*state.carry.shape, -1)

    def advance(
        self,
        state: BatchState,
        tokens: Tensor,
        following: NextTokens | None = None,
        *,
        track: bool = True,
        allow_pending: bool = False,
    ) -> Match:
        """Follow each hypothesis by each of its ``tokens`` [R, H, n]. The result has H x n hypotheses.

        ``following`` is ``next_tokens(state)``, if that is at hand. Without ``track``, progress into spellings is left
        out. With ``allow_pending``, text may end in a banned word, for a caller that knows what follows it.
        """
        if self.is_native:
            after, *outcome = native.kernels().advance(self.native, state, tokens, track, allow_pending)
            return Match(BatchState._make(after), *outcome)
        tables, columns, (requests, hypotheses, width) = self.tables, self._columns, tokens.shape
        counted = {column: self._count(column, state.nodes[..., column], state.carry, tokens) for column in columns}
        walks = {column: walk for column, (walk, _) in counted.items()}
        nothing = torch.zeros(requests, hypotheses * width, dtype=torch.bool, device=tokens.device)
        carry = walks[columns[0]].carry if walks else nothing.int()
        dead = walks[columns[0]].broken if self._strict else nothing
        pending = nothing  # a breach that one more letter would undo
        for column in self.ban_columns:
            first = walks[column].first[..., 0]
            dead, pending = dead | (first < AT_END), pending | (first == AT_END)

        seen = state.seen.repeat_interleave(width, 1)
        met, earned, credit = tables.padding[:, None].expand(-1, hypotheses * width, -1), *[nothing.float()] * 2
        if self.has_formula:
            goal, (first, counts) = tables.goal[:, None], (walks[FORMULA].first, counted[FORMULA][1])
            before, counts = seen, counts[..., : seen.shape[2]]
            seen = torch.minimum(before + (counts >> 1), goal)
            so_far = seen + (counts & 1)  # if the text ended here
            met = self._met(so_far)
            breach = self._breach(first[..., : seen.shape[2]], before, seen, so_far, met)
            if self.biased:
                weight = tables.weight[:, None]
                earned = (weight * so_far.clamp(max=1) + weight.clamp(max=REPEAT_BIAS) * (so_far - 1).relu()).sum(2)
            if breach is not None:
                dead, pending = dead | (breach < AT_END), pending | (breach == AT_END)

        unfinished = seen[..., : met.shape[2]] < tables.goal[:, None, : met.shape[2]]
        need = torch.where(met, unfinished & (tables.ending > 0)[:, None], (tables.cost + tables.ending)[:, None]).sum(
            2
        )
        progress, partial, guided = state.progress[:, :1, :0].expand(-1, met.shape[1], -1), nothing.float(), nothing
        if track:
            progress, guided = self._progress(state, following or self.next_tokens(state), tokens, met)
            spellings = tables.spellings
            share, own = progress / spellings.length.clamp(min=1)[:, None], progress
            if self.biased:
                weight, again = spellings.weight[:, None], seen.gather(2, spellings.flag[:, None].expand_as(share)) > 0
                credit = (share * torch.where(again, weight.clamp(max=REPEAT_BIAS), weight)).amax(2)
                share, own = share * (weight == 0), progress * (weight == 0)
            partial = share.amax(2)
            # A spelling under way replaces its clause's shortest one, if what is left of it is shorter still.
            saved = (tables.cost.gather(1, spellings.clause) - spellings.length).int()[:, None] + own
            saved = (saved * (own > 0)).amax(2).clamp_(min=0)
            need = need - saved
        can_end = ~(dead | pending)
        if self._strict:
            can_end &= carry == 0
            need = need + (carry & 3) * (saved == 0 if track else 1)
        satisfied = can_end & met.all(2)
        hit_stop = walks[STOP].first[..., 0] < AT_END if self.has_stop else nothing
        # A required phrase may pass through a banned word ("cat" in "catapult") or a stop string ("St. Louis").
        excused = ~nothing if allow_pending else nothing
        if track and pending is not nothing:
            excused = excused | tables.spellings.inside.gather(2, progress.long().mT).any(1)
        allowed = ~dead & (~pending | excused) & (~hit_stop | satisfied | guided)
        sink = torch.zeros_like(carry)
        nodes = torch.stack([walks[at].node if at in walks else sink for at in range(state.nodes.shape[2])], 2)
        opening = nothing
        if self.programs[0].opens_anywhere:
            opening = self.vocabulary.kinds(tokens.device)[tokens.flatten(1)] == OPENER
        after = BatchState(nodes, carry, seen, met, progress, opening, earned, credit)
        return Match(after, allowed, can_end, satisfied, hit_stop & satisfied, need, partial, guided)

    def pending(self, state: BatchState) -> Tensor:
        """[R, H, flags]: those that would fire if a boundary came next."""
        trie = self.dfa(FORMULA).trie
        return trie.flags[trie.edges[:, trie.classes[BEFORE]][state.nodes[..., FORMULA]]]

    def walk(self, column: int, node: Tensor, carry: Tensor, tokens: Tensor) -> TrieMatch:
        """[R, H] states of one automaton by [R, H, n] tokens, as [R, H x n]."""
        return self._count(column, node, carry, tokens)[0]

    def _count(self, column: int, node: Tensor, carry: Tensor, tokens: Tensor) -> tuple[TrieMatch, Tensor]:
        trie, text = self.dfa(column)
        walk = trie_count(trie, text, node.flatten(), carry.flatten(), tokens.flatten(0, 1), backend=self._backend)
        return tree_map(lambda x: x.view(len(tokens), -1, *x.shape[2:]), walk)

    def dfa(self, column: int) -> Dfa:
        arena, normalization = self._arena, STOP_NORMALIZATION if column == STOP else self.programs[0].normalization
        if column >= _LONG_BANS:
            bans = self._long_bans[column - _LONG_BANS]
            return Dfa(bans.automaton.trie(arena.device), self.vocabulary.text(bans.normalization, arena.device))
        trie = arena.formulas.trie if column == FORMULA else arena.phrases.trie
        return Dfa(trie, self.vocabulary.text(normalization, arena.device))

    @property
    def token_edges(self) -> Tensor:
        """``TokenText.edges``, which is the same under every normalization."""
        return self.dfa(BANS).text.edges

    def _start_nodes(self, program: Program, prompt: list[int]) -> list[int]:
        arena, context = self._arena, left_context(self.vocabulary.last_character(prompt))
        return [
            arena.phrases.start(program.ban_automaton, context),
            arena.formulas.start(program.automaton, context),
            arena.phrases.start(program.stop_automaton, context),
            *(bans.automaton.start(context) if bans in program.long_bans else 0 for bans in self._long_bans),
        ]

    def _met(self, counts: Tensor) -> Tensor:
        tables, flags = self.tables, counts >= self.tables.goal[:, None]
        clauses, negated_flags = tables.negates.shape[1:]
        met = flags[..., :clauses] | tables.padding[:, None]
        if negated_flags:
            met |= (~flags[..., :negated_flags]).float() @ tables.negates.float().mT > 0
        return met

    def _breach(self, first: Tensor, before: Tensor, seen: Tensor, so_far: Tensor, met: Tensor) -> Tensor | None:
        """[R, H]: below AT_END if the formula is lost for good, AT_END if it would be at a boundary, else NEVER."""
        tables, breach = self.tables, None
        if tables.negates.shape[2]:
            lost = ((tables.cost == UNREACHABLE) & tables.negates.any(2))[:, None]  # only its negations can meet it
            breach = torch.where((lost & ~self._met(seen)).any(2), 0, torch.where((lost & ~met).any(2), AT_END, NEVER))
        if self._ordered:
            goal = tables.goal[:, None]  # where in the token each clause came to be met
            at = torch.where(seen >= goal, first, torch.where(so_far >= goal, AT_END, NEVER))
            at = at.masked_fill_(before >= goal, -1)[..., : met.shape[2]]
            early = torch.where(tables.follows[:, None] & (at >= 0) & (at <= at.roll(1, 2)), at, NEVER).amin(2)
            breach = early if breach is None else torch.minimum(breach, early)
        return breach

    def _progress(self, state: BatchState, following: NextTokens, tokens: Tensor, met: Tensor) -> tuple[Tensor, Tensor]:
        """Each candidate's progress [R, H x n, S], and whether its token is a constraint token."""
        starts, continues = (part.int()[:, :, None] for part in following)
        tokens = tokens.int()[..., None]
        progress = torch.maximum((tokens == continues) * (state.progress + 1)[:, :, None], tokens == starts)
        if self._gaps:
            waits = self.tables.spellings.gap.gather(2, state.progress.long().mT).mT * state.progress
            ending = self.vocabulary.kinds(tokens.device)[tokens] == ENDING
            progress = torch.maximum(progress, waits[:, :, None] * ending)
        progress = progress.flatten(1, 2)
        unfinished = progress < self.tables.spellings.length.short()[:, None]
        return progress * (unfinished & self.wanted(met)), progress.amax(2) > 0


def unstarted(met: Tensor, partial: Tensor) -> Tensor:
    """Clauses that are neither met nor under way. A phrase's first token holds most of its surprise."""
    return (~met).sum(2) - (partial > 0).long()
