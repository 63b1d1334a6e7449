"""A long text in one pass: follow the model, and take each missing phrase where it is cheap.

The main row writes the model's own choices. Where a phrase costs less than a price that rises with each token, a rival
row takes it. A few tokens later the rival replaces the main row, unless that has come to the phrase by itself.
"""

import dataclasses
import itertools
import math
import operator
from typing import NamedTuple

from torch import Tensor

from ..engine.calls import Extend, Strategy
from ..search.repair import repaired
from ..search.task import Hypothesis, Task
from .choices import Choice, Choices, Chooser
from .last_sentence import last_sentence
from .single import rescored

RIVALS = 2
_BACK_UP, _RETRIES = 6, 4  # tokens that a ban can take back, and how often before the text gets further
_FREE_RUN, _LONGEST_RUN = 5, 16  # tokens before a token that also stand before an earlier use of it


@dataclasses.dataclass(frozen=True)
class Rules:
    """In nats, unless they say otherwise. bench/ablations.py shows what each is worth."""

    price: float = 2.0  # the regret that a phrase may cost at the start
    rise: float = 0.04  # and more with each token
    echo: float = 4.0  # against a hinted phrase that would open the text, or follow another as in a list
    lookahead: int = 4  # tokens after its phrase, before a rival can win
    misfit: float = 0.5  # the share that counts of the model's greater surprise at those
    repeat: float = 1.5  # for each token by which a repeat grows
    ending: float = 4.0  # for an end, once the model has asked for one in vain
    last_sentence: bool = True  # for the phrases that are missing at the end
    back_up: bool = True  # to the start of a banned phrase, so that no stump is left


RULES = Rules()


class Text(NamedTuple):
    state: bytes
    tokens: tuple[int, ...] = ()
    choices: tuple[Choice, ...] = ()
    others: tuple[list[Choice], ...] = ()  # at each place, the next best first
    steered: bool = False  # it need not be what the model would have written
    overtime: bool = False  # the model has asked for an end in vain
    loops: int = 0  # the repeats that were broken off

    @property
    def ended(self) -> bool:
        return bool(self.choices) and self.choices[-1].ends

    def then(self, choice: Choice, others: list[Choice]) -> "Text":
        grown = (*self.tokens, choice.token), (*self.choices, choice), (*self.others, others)
        return Text(choice.step.state, *grown, self.steered or choice.regret > 0, self.overtime, self.loops)


class Rival(NamedTuple):
    text: Text
    start: int  # where it left the main row
    cost: float
    after: int  # tokens since its phrase was whole


def one_pass(task: Task, blocked: Tensor, backend: str) -> Strategy:
    """``blocked`` [vocab] has the tokens that are never written."""
    task = task._replace(
        program=task.program.anywhere(), options=dataclasses.replace(task.options, num_beams=1 + RIVALS)
    )
    writer = _Writer(task, Chooser(task, blocked, backend))
    main, rivals = (
        Text(writer.matcher.start(task.prompt), steered=bool(task.hint or task.program.clauses)),
        list[Rival](),
    )
    if task.observer:
        task.observer(task, "It follows the model, but for these:")
    while not main.ended:
        logits = yield Extend(task, [main.tokens, *(rival.text.tokens for rival in rivals)], writer.settled)
        main, first, ranked = writer.ranked(main, logits[:1])
        followed = (writer.followed(rival, logits[at : at + 1]) for at, rival in enumerate(rivals, 1))
        rivals = list(filter(None, followed))
        lacks = first in task.options.eos_token_id and not all(writer.matcher.met(main.state))
        if not ranked or (lacks and RULES.last_sentence and len(main.tokens) >= task.options.min_new_tokens):
            if whole := [rival for rival in rivals if rival.after]:  # the main row goes no further, but these can
                main, rivals = writer.replaced(main, min(whole, key=lambda rival: rival.cost)), []
                continue
            break
        rivals += writer.offers(main, ranked)
        main, rivals = writer.chosen(writer.grown(main, first, ranked), rivals)

    tokens, met, clauses = list(main.tokens), writer.matcher.met(main.state), len(task.program.clauses)
    logprobs, regrets = [one.logprob for one in main.choices], [one.regret for one in main.choices]
    if main.ended and all(met):
        found = Hypothesis(tokens, logprobs, 0.0, [True] * clauses, task.reason(tokens, True))
    elif lacks and not main.ended and (longer := (yield from last_sentence(task, tokens, met, first))):
        found = Hypothesis(longer, [], 0.0, [True] * clauses, "stop")
    else:
        found = repaired(task, tokens, set(blocked.nonzero()[:, 0].tolist()), main.ended)
    own = sum(itertools.takewhile(bool, map(operator.eq, tokens, found.tokens)))  # the model did not choose the others
    found = found._replace(regrets=regrets[:own] + [math.inf] * (len(found.tokens) - own))
    exact = task.hint or (found.token_logprobs and task.options.repetition_penalty == 1)  # a hint has it scored later
    return [found] if exact else (yield from rescored(task, [found]))


class _Writer:
    def __init__(self, task: Task, chooser: Chooser) -> None:
        self._task, self._chooser, self.matcher, self._rules = task, chooser, chooser.matcher, RULES
        self._pieces, program = task.program.vocabulary.pieces, task.program
        self._backs_up = self._rules.back_up and bool(program.ban_lists or min(program.bias.values(), default=0) < 0)
        self._prompt = "".join(map(chr, task.prompt))
        self.settled = self._retries = 0

    def ranked(self, text: Text, logits: Tensor) -> tuple[Text, int, list[Choice]]:
        """The text with what its logits have shown, the model's own token, and the legal choices, best first."""
        first, legal = self._chooser.choices(text.tokens, text.state, logits)
        if self._refused_end(Choices(first, legal)):
            text = text._replace(overtime=True)
        written = "".join(map(chr, text.tokens)) if text.steered and self._rules.repeat else ""
        repeats = (
            {one.token: self._repeat(written, one.token) for one in legal} if self._repeat_under_way(written) else {}
        )
        spent = len(text.tokens) / self._task.options.max_new_tokens
        ending = text.loops + text.overtime * self._rules.ending * (1 + 3 * spent**2)
        earned = self.matcher.earned if self._task.program.bias else lambda _: 0.0
        if echo := self._rules.echo * bool(self._task.hint and self._would_echo(text)):
            legal = [one._replace(regret=one.regret + echo) if one.step.guided else one for one in legal]
        legal.sort(key=lambda one: one.regret + repeats.get(one.token, 0) - earned(one.step.state) - ending * one.ends)
        return (
            text._replace(loops=text.loops + 1) if repeats.get(first) and legal[0].token != first else text,
            first,
            legal,
        )

    def grown(self, main: Text, first: int, ranked: list[Choice]) -> Text:
        """By its best choice. Where a ban or a bias has put the model's own aside, it may back up instead."""
        best = ranked[0]
        if (
            best.regret > 0
            and self._backs_up
            and self._retries < _RETRIES
            and (earlier := self._backed_up(main, first, best))
        ):
            self._retries += 1
            self._tell("Backing up", len(earlier.tokens) - 1, earlier, main)
            return earlier
        return main.then(best, ranked[1:])

    def offers(self, main: Text, ranked: list[Choice]) -> list[Rival]:
        """A rival for each choice that gets further with a phrase than the best does, or keeps one whole."""
        best, *others = ranked
        gain = self._gain(best.step.state, best.step.partial)
        return [
            Rival(main.then(one, []), len(main.tokens), one.regret - best.regret, 0)
            for one in others
            if self._gain(one.step.state, one.step.partial) > gain or (one.step.guided and not best.step.guided)
        ]

    def followed(self, rival: Rival, logits: Tensor) -> Rival | None:
        """It finishes its phrase, keeps it whole, and then follows the model."""
        text, _, ranked = self.ranked(rival.text, logits)
        under_way, met = self.matcher.under_way(text.state) and not rival.after, self.matcher.met(text.state)
        for choice in ranked:
            state = choice.step.state
            keeps = sum(self.matcher.met(state)) >= sum(met) and self.matcher.earned(state) >= self.matcher.earned(
                text.state
            )
            if choice.step.guided if under_way else keeps:
                others = [one for one in ranked if one is not choice] * (not under_way)
                cost = rival.cost + choice.regret - ranked[0].regret
                return Rival(text.then(choice, others), rival.start, cost, rival.after + (not under_way))
        return None

    def chosen(self, main: Text, rivals: list[Rival]) -> tuple[Text, list[Rival]]:
        """The main row, which a rival may have become, and the rivals that are still worth a row."""
        price, met, earned = self._price(main), sum(self.matcher.met(main.state)), self.matcher.earned(main.state)
        hopeful: list[tuple[float, Rival]] = []
        for rival in rivals:
            text = rival.text
            if len(text.tokens) != len(main.tokens):  # the main row has backed up
                continue
            clauses, bias = self.matcher.hopes(text.state) if not rival.after else (0, 0.0)
            worth = price * (sum(self.matcher.met(text.state)) + clauses - met)
            worth += self.matcher.earned(text.state) + bias - earned
            if (margin := worth - rival.cost - self._misfit(rival, main)) > 0:
                hopeful.append((margin - 2 * self.matcher.under_way(text.state) * (not rival.after), rival))
        rivals = [rival for _, rival in sorted(hopeful, key=lambda pair: -pair[0])]
        if rivals and (best := rivals[0]).after + best.text.ended:
            waits = self._rules.lookahead + self.matcher.under_way(main.state)
            if best.text.ended or main.ended or best.after >= waits:
                main, rivals = self.replaced(main, best), []
        rivals = [rival for rival in rivals if not rival.text.ended][:RIVALS]
        settled = min([len(main.tokens) - _BACK_UP * self._backs_up, *(rival.start for rival in rivals)])
        if settled > self.settled:
            self.settled, self._retries = settled, 0
        return main, rivals

    def replaced(self, main: Text, rival: Rival) -> Text:
        self._tell(f"For {rival.cost:.1f} nats", rival.start, rival.text, main)
        return rival.text

    def _tell(self, why: str, start: int, new: Text, old: Text) -> None:
        if self._task.observer:
            taken, left = (self._task.program.vocabulary.decode(list(text.tokens[start:])) for text in (new, old))
            self._task.observer(self._task, f"{why}, at token {start + 1}: {taken!r} in place of {left!r}")

    def _price(self, text: Text) -> float:
        rules, length, limit = self._rules, len(text.tokens), self._task.options.max_new_tokens
        spent = length / max(1, limit - text.choices[-1].step.need)
        return rules.price + rules.rise * length + 16 * spent**3

    def _gain(self, state: bytes, partial: float) -> tuple[float, float]:
        return sum(self.matcher.met(state)) + partial, self.matcher.earned(state) + self.matcher.hopes(state)[1]

    def _misfit(self, rival: Rival, main: Text) -> float:
        """A phrase that does not belong leaves the model unsure of what follows."""
        ours, theirs = (sum(one.logprob for one in text.choices[-rival.after :]) for text in (rival.text, main))
        return self._rules.misfit * max(0.0, theirs - ours) if rival.after else 0.0

    def _would_echo(self, text: Text) -> bool:
        """Whether a phrase that began here would be the first word, or have only a comma between it and another."""
        if self.matcher.under_way(text.state):
            return False
        if len(text.tokens) < 3 and not any(map(str.isalnum, self._task.text(list(text.tokens), final=False))):
            return True
        return len(text.tokens) > 1 and self._pieces[text.tokens[-1]] == b"," and text.choices[-2].step.guided

    def _refused_end(self, choices: Choices) -> bool:
        first, piece = choices.first, self._pieces[choices.first]
        ends = first in self._task.options.eos_token_id or any(s.encode() in piece for s in self._task.program.stops)
        return ends and all(one.token != first for one in choices.legal)

    def _repeat_under_way(self, written: str) -> bool:
        return len(written) > _FREE_RUN and written[-_FREE_RUN - 1 :] in written[:-1]

    def _repeat(self, written: str, token: int) -> float:
        """A repeat that the prompt has too may be a copy."""
        runs = range(_FREE_RUN + 1, min(_LONGEST_RUN, len(written)) + 1)
        repeated = (written[-run:] + chr(token) for run in runs)
        return self._rules.repeat * sum(written.count(run) >= max(1, self._prompt.count(run)) for run in repeated)

    def _backed_up(self, main: Text, first: int, best: Choice) -> Text | None:
        """To the next best choice where the unwanted phrase began, if that costs less or a stump would be left."""
        program, tokens = self._task.program, main.tokens
        step = self.matcher.advance(main.state, first)
        loss = self.matcher.earned(main.state) - self.matcher.earned(step.state)
        if step.allowed and loss <= 0:
            return None
        starts = range(len(tokens), self.settled - 1, -1)
        unwanted = (
            at for at in starts if self._unwanted([*self._task.prompt[-4:], *tokens[:at]][-4:], (*tokens[at:], first))
        )
        at = next(unwanted, len(tokens))
        if at == len(tokens) or not main.others[at]:
            return None
        choice, *others = main.others[at]
        stump = not step.allowed and program.vocabulary.continues_word(tokens[-1], first)
        if not stump and choice.regret - main.choices[at].regret >= best.regret:
            return None
        return main._replace(tokens=tokens[:at], choices=main.choices[:at], others=main.others[:at]).then(
            choice, others
        )

    def _unwanted(self, before: list[int], tokens: tuple[int, ...]) -> bool:
        """Whether these tokens alone hold a banned phrase, or one with a bias against it."""
        state = self.matcher.start(before)
        for token in tokens:
            state = (step := self.matcher.advance(state, token, allow_pending=True)).state
        return not step.can_end or self.matcher.earned(state) < 0
