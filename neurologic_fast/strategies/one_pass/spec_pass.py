"""One pass under a spec. Every text that it keeps has a plan, so it needs no repair."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

from torch import Tensor

from ...constraints.lazy.base import DEAD
from ...constraints.packed import Step
from ...constraints.spec.matcher import SpecMatcher
from ...engine.calls import Compute, Extend, Strategy
from ...search.task import Task
from ..single import rescored
from ..spec_search import finished
from . import RULES
from .back_up import BackUp
from .choices import Choice
from .exits import Exits
from .ranking import Ranker
from .rivals import LAST_PRICE, RIVALS, Rival, Rivals
from .spec_choices import SpecChooser
from .text import Text

_REFUSAL = 3.0  # nats that the price gains whenever the model would have closed the last place for a phrase
_PATIENCE = 100  # tokens that the model has to reach a count of letters by itself


def spec_pass(task: Task, blocked: Tensor, backend: str) -> Strategy:
    task = task._replace(
        program=task.program.anywhere(), options=dataclasses.replace(task.options, num_beams=1 + RIVALS)
    )
    # Its choices need whole rows. So one copy brings them all to the host, which then scans them itself.
    blocked, backend = blocked.cpu(), "auto" if backend == "triton" else backend
    chooser: SpecChooser = yield Compute(lambda: SpecChooser(task, blocked, backend))
    matcher, ranker, exits = chooser.matcher, _Ranker(task, chooser, RULES), Exits(task, chooser)
    rivals, back_up = _Rivals(task, ranker, matcher, RULES), _BackUp(task, matcher)
    main, settled, refusals = Text(matcher.first, steered=True), 0, 0
    respell = matcher.respell if task.program.case else None
    # No repair can take back what a stream has shown, so that need not know the constraints.
    shown = task._replace(program=task.program.stops_only(), respell=respell)
    if task.observer:
        task.observer(task, "It follows the model, but for these:")

    while not main.ended and main.state.length < matcher.maximum:
        logits = (yield Extend(shown, [main.tokens, *rivals.tokens], settled)).cpu()
        matcher.patient = len(main.tokens) < _PATIENCE and not (main.overtime or chooser.budget.near(main.state))
        main, first, ranked = ranker.ranked(main, logits[:1])
        rivals.follow(logits)
        refused = all(one.token != first for one in ranked)
        if shorter := exits.taken(main, refused, ranked, settled):
            main, back_up.settled = shorter, len(shorter.tokens)
            rivals.clear()
        elif not ranked:
            break
        else:
            refusals += refused and (first in matcher.ends or matcher.advance(main.state, first).allowed)
            rivals.pressure = _REFUSAL * refusals + LAST_PRICE * chooser.budget.spent(main.state) ** 3
            rivals.fork(main, ranked)
            main = rivals.judged(back_up.earlier(main, first, ranked[0]) or main.then(ranked[0], ranked[1:]))
            back_up.settle(main, rivals.starts)
            exits.passed(main)
        settled = max(settled, min(back_up.settled, exits.floor))

    spelled = [respell([token]) if respell else [token] for token in main.tokens]
    found = finished(task, matcher, list(itertools.chain(*spelled)), main.state)
    regrets = [one.regret / len(own) for one, own in zip(main.choices, spelled, strict=True) for _ in own]
    regrets += [math.inf] * (len(found.tokens) - len(regrets))
    found = found._replace(token_logprobs=[one.logprob for one in main.choices], regrets=regrets)
    scored = task.hint or (found.tokens == list(main.tokens) and task.options.repetition_penalty == 1)
    return [found] if scored else (yield from rescored(task, [found]))


class _Ranker(Ranker):
    def _alike(self, tokens: Sequence[int]) -> str:
        """A model that is kept from repeating a word turns to its other cases, which may be written alike."""
        return "".join(map(self._letter, tokens))

    @functools.cached_property
    def _letter(self) -> Callable[[int], str]:
        pieces, numbers = self._pieces, dict[bytes, int]()
        return functools.cache(
            lambda token: chr(numbers.setdefault(pieces[token].lower().strip() or pieces[token], len(numbers)))
        )

    def ranked(self, text: Text, logits: Tensor) -> tuple[Text, int, list[Choice]]:
        """The best has a plan. The others may have none."""
        text, first, ranked = super().ranked(text, logits)
        return text, first, list(itertools.dropwhile(lambda one: not self._matcher.viable(one.step.state), ranked))

    def _repeats(self, text: Text, legal: list[Choice]) -> dict[int, float]:
        return super()._repeats(text, legal) if text.state.state.reading.in_prose else {}


class _Rivals(Rivals):
    pressure = 0.0  # nats on top of the price

    def _price(self, main: Text) -> float:
        return super()._price(main) + self.pressure

    def _margin(self, rival: Rival, main: Text) -> float:
        margin = super()._margin(rival, main)
        return margin if margin <= 0 or self._matcher.viable(rival.text.state) else 0.0  # type: ignore[attr-defined]


class _BackUp(BackUp):
    def __init__(self, task: Task, matcher: SpecMatcher) -> None:
        super().__init__(task, matcher, RULES)  # type: ignore[arg-type]
        self._phrases, self._spec, self._viable = matcher.reader.phrases, matcher.spec, matcher.viable

    def _start(self, main: Text, first: int, step: Step) -> tuple[int, bool]:
        """Also the start of a word that is not listed, and of a match of a count that is full."""
        (at, stump), reading, tokens = (
            super()._start(main, first, step),
            main.state.state.reading,
            (*main.tokens, first),
        )
        if at < len(main.tokens) or step.allowed or not reading.in_prose or first in self._task.options.eos_token_id:
            return at if reading.in_prose else len(main.tokens), stump
        text = self._task.program.vocabulary.decode([first])
        broken = [
            index
            for index, count in enumerate(self._spec.counts)
            for node, matches in [count.automaton.walk(reading.nodes[index], text)]
            if not count.raw and reading.sure[index] + matches + self._spec.pending(index, node) > count.maximum
        ]

        def inside(at: int) -> bool:
            nodes = main.choices[at - 1].step.state.state.reading.nodes
            begun = any(
                nodes[i].distance < self._spec.counts[i].automaton.root.distance or (nodes[i].at_end >= DEAD)
                for i in broken
            )
            return begun or self._task.program.vocabulary.continues_word(tokens[at - 1], tokens[at])

        while broken and at > self.settled and inside(at):
            at -= 1
        return at, True

    def _usable(self, choices: list[Choice]) -> list[Choice]:
        return list(itertools.dropwhile(lambda one: not self._viable(one.step.state), choices))
