"""The reply loop: a pass of the model, and then the main row goes on by a token, or goes back."""

import itertools

from torch import Tensor

from ...constraints.completion import NOTHING
from ...constraints.tracker import Tracker
from ...engine.calls import Calls, Extend
from ...search.task import Hypothesis, Task
from ..finish import finished
from .back_up import BackUp
from .branches import PhraseBranches
from .choices import Chooser
from .departures import Departures
from .last_sentence import could_help, last_sentence
from .limits import Limits
from .ranking import Ranked, Ranker
from .recital import Recitals
from .sign_off import SignOff
from .structure import with_joined_bracket, with_value_ended
from .text import ReplyRules, Text

_REACH, _VALUE_REACH = 6, 16  # tokens that backing up can always take back: of a phrase, and of a value in a format
_SEARCH_EVERY = 8  # steps between two searches for a completion, which let a stream go on. A long one has more.


class ReplyLoop:
    def __init__(self, task: Task, tracker: Tracker, blocked: Tensor, backend: str, rules: ReplyRules) -> None:
        self._task, self._tracker, self._rules, self._traits = task, tracker, rules, task.program.traits
        self._chooser = Chooser(task, tracker, blocked, backend)
        self._ranker = Ranker(task, tracker, self._chooser, rules)
        self._branches = PhraseBranches(task, tracker, self._ranker, rules)
        self._back_up, self._limits = BackUp(task, tracker), Limits(task, tracker, self._chooser, rules)
        self._sign_off, self._recitals = SignOff(task.program.vocabulary), Recitals(task)
        self._departures = Departures(task, tracker, blocked, self._lookahead)
        # The settled tokens have a completion, so nothing takes them back, and a stream need not know the constraints.
        self._settled = self._steps = 0
        self._shown = task._replace(program=task.program.stops_only(), respell=tracker.respell)
        self._passes, self._base = self._shown, 0  # the model's task, whose prompt has so many of the text's tokens
        self._may_add_sentence = rules.last_sentence

    def write(self, steered: bool) -> Calls[tuple[Text, Hypothesis]]:
        """The main row, and the output that it has led to, which has no log-probabilities yet."""
        task, tracker, branches = self._task, self._tracker, self._branches
        main = Text(tracker.first, steered=bool(steered or task.hint or tracker.first.status.met))
        while not main.position.ended and not main.done:
            texts = [main, *(branch.text for branch in branches.rows)]
            rows = [text.tokens[self._base :] for text in texts]
            settled, scans = self._settled - self._base, self._chooser.scans(texts)
            expected = [self._expected(text) for text in texts] if task.speculative else []
            logits = yield Extend(self._passes, rows, settled, scans, expected, on_host=not self._traits.dense)
            ranking = self._ranker.ranked(main, logits[:1])
            branches.follow(logits)
            main = ranking.text
            if mended := (yield from self._departures.mended(ranking, self._settled)):
                main, branches.rows = mended, []
            elif not (self._may_add_sentence and ranking.first in tracker.ends and could_help(task, tracker, main)):
                main = self._next(ranking, logits[:1])
            elif best := branches.best(main):
                main = best
            elif found := (
                yield from last_sentence(task, tracker, *self._sign_off.apart(list(main.tokens)), main.status.met)
            ):
                return main, found
            else:
                self._may_add_sentence, main = False, self._restarted(main, self._passes.hint != "")
            main = self._corrected(main)
            self._settle(main)
        spelled = [own for token in main.tokens for own in (tracker.respell(token) if tracker.respell else [token])]
        return main, finished(task, tracker, spelled, main.position, main.cut)

    def _expected(self, text: Text) -> list[int]:
        """The bytes that a format forces, or else the rest of a phrase under way."""
        constraint, vocabulary, state = self._tracker.constraint, self._task.program.vocabulary, text.position.state
        if text.forced and self._traits.copies:
            return [own[0] for own in itertools.takewhile(lambda own: len(own) == 1, text.forced)]
        if not self._traits.dense and (forced := text.status.forced or constraint.expected(state)):
            return list(vocabulary.spell_bytes(forced) or ())
        tokens: list[int] = []
        while text.status.under_way and state is not None and len(tokens) < _VALUE_REACH:
            if not (continues := constraint.candidates(state, lambda _: [])[1]):
                break
            tokens.append(continues[0])
            state = constraint.advance(state, vocabulary.pieces[tokens[-1]], tokens[-1])
        return tokens

    def _lookahead(self, tokens: tuple[int, ...]) -> Extend:
        return Extend(self._passes, [tokens[self._base :]], self._settled - self._base, on_host=True)

    def _next(self, ranking: Ranked, logits: Tensor) -> Text:
        main, branches, settled = ranking.text, self._branches, self._settled
        other = self._back_up.from_pending(ranking)
        if not other and not main.forced and self._rules.back_up:
            other = self._back_up.from_ban(ranking, settled)
        if not other and ranking.refused and self._traits.structured:
            other = with_value_ended(self._tracker, ranking)
        if not other and ranking.refused:
            other = self._limits.instead(ranking, self._ranker.is_end(ranking.first), settled)
        if not other and not main.forced and self._rules.joins:
            other = with_joined_bracket(self._tracker, ranking, settled, bool(self._task.hint))
        if other and other.tokens == main.tokens and not other.done:  # these logits still serve
            ranking, other = self._ranker.ranked(other, logits), None
        if other:
            branches.rows = []
            return other
        if not ranking.choices:
            return branches.best(main) or self._limits.from_dead_end(ranking.text, settled)
        if not self._sign_off.certain:
            branches.fork(ranking)
        return branches.judged(ranking.taking(ranking.choices[0]))

    def _corrected(self, main: Text) -> Text:
        """What has to be seen to once a token is written."""
        other, settled = self._back_up.from_wrong_case(main, self._settled), self._settled
        if (at := self._recitals.start(main, settled)) is not None:
            # A text that only opens with the hint's words still needs the hint.
            keeps_hint = self._tracker.respell or (not at and not self._traits.structured)
            other = self._back_up.avoiding(main, at) if keeps_hint else self._restarted(main.until(at), False)
        other = other or self._limits.from_loop(main, settled)
        if not other and main.ended and not main.position.ended and not main.done:
            other = self._limits.at_limit(main, settled)
        if other:
            main, self._branches.rows = other, []
        return main._replace(done=True) if main.position.length == self._tracker.max_tokens else main

    def _restarted(self, main: Text, hinted: bool) -> Text:
        """The model gets the text as part of a new prompt, which settles it."""
        if not self._tracker.completion(main.position):
            main = self._limits.from_dead_end(main, self._settled)
        if not main.done:
            self._passes = self._shown.after(list(main.tokens))
            self._settled = self._base = len(main.tokens)
        if not hinted:
            self._passes, self._recitals.wording = self._passes.without_hint(), None
        return main

    def _settle(self, main: Text) -> None:
        status, length = main.status, len(main.tokens)
        known = main.until(self._settled).position.completion or NOTHING
        search = self._steps % max(_SEARCH_EVERY, len(known.tokens) // 2) == 0
        self._steps += 1
        wants_phrases = self._rules.sign_off and 0 in status.met and not self._traits.structured
        self._sign_off.follow(main.tokens if wants_phrases else (), self._settled)
        holds = [
            length - (_VALUE_REACH if self._traits.dead_ends else _REACH),
            *(one.start for one in self._branches.rows),
        ]
        holds.append(self._departures.hold(main))
        holds += [] if self._sign_off.start is None else [self._sign_off.start]
        holds += [at for at in range(self._settled, length) if main.choices[-1].pending and main.choices[at].pending]
        if self._recitals.wording and (status.missing or not self._traits.dense):
            holds.append(self._recitals.sentence_start(main, length) or length)
        end = self._limits.hold(main, min(holds), self._settled, search)
        if end > self._settled and (search or len(known.tokens) <= 2 * _SEARCH_EVERY):
            position = main.choices[end - 1].position
            position.previous = position.previous or known.data
            if self._tracker.completion(position, search):
                self._settled = end
