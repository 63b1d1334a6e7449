"""The last resort of a search that met a dead end: finish its text without the model.

The search reserves tokens for each unmet clause, but cannot foresee that a ban, an n-gram rule or a clause with a
negation will block the way. The repair backs up, and tries the required phrases in every order that matters.
"""

import torch

from ..constraints.matcher import Matcher, MatchState
from ..models.cache import ForkedCache
from ..tensors import take
from .state import Hypothesis, Setup, Task

_WIDTH = 64
_FILLERS = (",", " and", " a", " the", " ", "-")  # to part two phrases that must not touch, or to add length


def repair(setup: Setup, task: Task, tokens: list[int]) -> list[int] | None:
    """A start of ``tokens`` and a way on from it that meets every clause."""
    options, vocabulary = setup.options, task.constraints._vocabulary
    matcher = Matcher(task.constraints, backend="torch")
    fillers = [ids[0] for text in _FILLERS if (ids := vocabulary.spell_shortest(text)) and len(ids) == 1]
    states, _ = _replay(matcher, task, tokens)
    cuts = {max(0, len(states) - (1 << power)) for power in range(len(states).bit_length() + 1)}
    for cut in sorted(cuts, reverse=True):
        for rest in _completions(
            matcher, states[cut], fillers, options.min_new_tokens - cut, options.max_new_tokens - cut
        ):
            whole = tokens[:cut] + rest
            if not setup.inputs.blocked[whole].any() and set(whole[:-1]).isdisjoint(options.eos_token_id):
                return whole
    return None


def conclude(setup: Setup, task: Task, tokens: list[int]) -> Hypothesis:
    """The longest start of ``tokens`` that breaks no constraint by ending, scored by the model."""
    states, length = _replay(Matcher(task.constraints, backend="torch"), task, tokens)
    tokens, model = tokens[:length], setup.cache._model
    cache = ForkedCache(
        model, [task.prompt], sources=[task.source] if task.source else None,
        slots=length + 1, max_tokens=length + 1, backend=setup.backend, _meter=setup.meter,
    )  # fmt: skip
    branches, logprob = cache.roots(), 0.0
    for last, token in zip([task.prompt[-1], *tokens], tokens, strict=False):
        branches, logits = cache.extend(branches, torch.tensor([last], device=model.device))
        logprob += float(logits[0].float().log_softmax(0)[token])
    met = states[length].met[0, 0, : len(task.constraints.clauses)].tolist()
    return Hypothesis(tokens, logprob, logprob / max(1, length) ** setup.options.length_penalty, met)


def _replay(matcher: Matcher, task: Task, tokens: list[int]) -> tuple[list[MatchState], int]:
    """The state after each start of ``tokens``, and the length of the longest start that could end there."""
    states, clean = [matcher.start([task.prompt])], 0
    for token in tokens:
        match = matcher.advance(states[-1], torch.tensor([[[token]]]))
        states.append(match.state)
        clean = len(states) - 1 if match.can_end else clean
    return states, clean


def _completions(matcher: Matcher, state: MatchState, fillers: list[int], least: int, most: int) -> list[list[int]]:
    """A beam search on the tokens still needed, over distinct states."""
    written: list[list[int]] = [[]]
    idle, fewest = 0, float("inf")
    for length in range(1, most + 1):
        guides = matcher.guides(state)
        tokens = torch.cat([guides, guides.new_tensor(fillers).expand(1, len(written), -1)], 2)
        match = matcher.advance(state, tokens.clamp(min=0))
        width, flat_tokens = tokens.shape[2], tokens.flatten().tolist()
        open_ = (match.allowed[0] & (tokens.flatten() >= 0)).nonzero()[:, 0]
        order = open_[match.need[0, open_].argsort(stable=True)].tolist()
        done = [written[i // width] + [flat_tokens[i]] for i in order[:_WIDTH] if match.satisfied[0, i]]
        if done and length >= least:
            return done[:4]
        distinct: dict[bytes, int] = {}
        for index in order:
            if not match.stopped[0, index] and len(distinct) < _WIDTH:
                distinct.setdefault(b"".join(part[0, index].numpy().tobytes() for part in match.state), index)
        if not distinct:
            break
        need = int(match.need[0, order[0]])
        idle, fewest = (0, need) if need < fewest or length < least else (idle + 1, fewest)
        if idle > 2 * matcher._tables.spellings.tokens.shape[2] + 8:
            break
        written = [written[index // width] + [flat_tokens[index]] for index in distinct.values()]
        state = take(match.state, torch.tensor([list(distinct.values())]))
    return []
