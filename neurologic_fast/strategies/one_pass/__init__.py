"""A long text in one pass: follow the model, and take each missing phrase where it is cheap.

The main row writes the model's own choices. Where a phrase costs less than a price that rises with each token, a rival
row takes it. A few tokens later the rival replaces the main row, unless that has come to the phrase by itself.
"""

import dataclasses
import itertools
import math
import operator

from torch import Tensor

from ...engine.calls import Extend, Strategy
from ...search.repair import repaired
from ...search.task import Hypothesis, Task
from ..single import rescored
from .back_up import BackUp
from .choices import Chooser
from .last_sentence import last_sentence
from .ranking import Ranker
from .rivals import RIVALS, Rivals
from .sign_off import SignOff
from .text import Rules, Text

__all__ = ["RIVALS", "RULES", "Rules", "one_pass"]

RULES = Rules()


def one_pass(task: Task, blocked: Tensor, backend: str) -> Strategy:
    """``blocked`` [vocab] has the tokens that are never written."""
    options, program = dataclasses.replace(task.options, num_beams=1 + RIVALS), task.program.anywhere()
    task = task._replace(program=program, options=options)
    chooser = Chooser(task, blocked, backend)
    matcher, ranker = chooser.matcher, Ranker(task, chooser, RULES)
    rivals, back_up = Rivals(task, ranker, matcher, RULES), BackUp(task, matcher, RULES)
    sign_off = SignOff(program.vocabulary)
    main = Text(matcher.start(task.prompt), steered=bool(task.hint or program.clauses))
    if task.observer:
        task.observer(task, "It follows the model, but for these:")

    while not main.ended:
        scans = chooser.scans([(text.tokens, text.state) for text in (main, *rivals.texts)])
        logits = yield Extend(task, [main.tokens, *rivals.tokens], back_up.settled, scans)
        main, first, ranked = ranker.ranked(main, logits[:1])
        rivals.follow(logits)
        lacks = first in options.eos_token_id and not all(matcher.met(main.state))
        if ranked and not (lacks and RULES.last_sentence and len(main.tokens) >= options.min_new_tokens):
            if not sign_off.certain:
                rivals.fork(main, ranked)
            main = rivals.judged(back_up.earlier(main, first, ranked[0]) or main.then(ranked[0], ranked[1:]))
        elif heir := rivals.heir(main):
            main = heir
        else:
            break
        sign_off.follow(main.tokens if RULES.sign_off and not all(matcher.met(main.state)) else (), back_up.settled)
        back_up.settle(main, [*rivals.starts, len(main.tokens) if sign_off.start is None else sign_off.start])

    tokens, met, all_met = list(main.tokens), matcher.met(main.state), [True] * len(program.clauses)
    if main.ended and all(met):
        found = Hypothesis(tokens, [one.logprob for one in main.choices], 0.0, all_met, task.reason(tokens, True))
    elif lacks and not main.ended and (longer := (yield from last_sentence(task, *sign_off.apart(tokens), met, first))):
        found = Hypothesis(longer, [], 0.0, all_met, "stop")
    else:
        found = repaired(task, tokens, set(blocked.nonzero()[:, 0].tolist()), main.ended)
    own = sum(itertools.takewhile(bool, map(operator.eq, tokens, found.tokens)))  # the model did not choose the others
    found = found._replace(regrets=[one.regret for one in main.choices[:own]] + [math.inf] * (len(found.tokens) - own))
    scored = task.hint or (found.token_logprobs and options.repetition_penalty == 1)  # after a hint it will be, later
    return [found] if scored else (yield from rescored(task, [found]))
