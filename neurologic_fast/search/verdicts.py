"""Judge: mix a scorer's verdicts into the ranks, and into the final pick."""

import torch

from .options import Options
from .selection import mixed, wanted, written
from .shortlist import first_rank
from .state import Candidates, Hypothesis, Setup, State, Task


def judged(setup: Setup, state: State, candidates: Candidates) -> Candidates:
    """Between two calls of the scorer, a candidate has the last verdict on its beam."""
    beams, every, n = state.beams, setup.options.scorer_every, candidates.valid.shape[1]
    assert beams.verdict is not None
    verdict = beams.verdict.repeat_interleave(n // beams.verdict.shape[1], 1)
    lengths = (state.length + 1).tolist()
    due = [row for row, length in enumerate(lengths) if every and length % every == 0]
    if due:
        tokens = written(state, candidates, torch.arange(n, device=verdict.device).expand_as(verdict))
        for row in due:
            task, valid = setup.tasks[row], candidates.valid[row]
            assert task.judge
            texts = list(map(task.text, tokens[row, valid, : lengths[row]].tolist()))
            verdict[row, valid] = verdict.new_tensor(task.judge.verdicts(texts, candidates.ends[row, valid].tolist()))
    score = mixed(setup.options, candidates.logprob, verdict)
    return candidates._replace(
        verdict=verdict, rank=first_rank(setup, state, candidates.token, candidates.match, score)
    )


def final(options: Options, task: Task, found: list[Hypothesis]) -> list[Hypothesis]:
    """Every output gets a verdict of its own, in one call for those that have none yet."""
    assert task.judge
    if options.scorer_margin:
        found = [one._replace(score=one.logprob / max(1, len(one.tokens)) ** options.length_penalty) for one in found]
        needed = min(one.score for one in found[: wanted(options, task.constraints._free)]) - options.scorer_margin
        found = [one for one in found if one.score >= needed]
        if len(found) == 1 and not task.judge.opener:  # it has no rival, here or under another opener
            return found
    verdicts = task.judge.verdicts([task.text(one.tokens) for one in found], [True] * len(found))
    return [
        one._replace(
            verdict=verdict,
            score=mixed(options, one.logprob, verdict) / max(1, len(one.tokens)) ** options.length_penalty,
        )
        for one, verdict in zip(found, verdicts, strict=True)
    ]
