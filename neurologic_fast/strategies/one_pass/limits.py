"""The model's choice stands while the constraint takes it. Only at a limit or a dead end does a text go back."""

import itertools

from ...constraints.exits import Exit, Exits
from ...constraints.interface import Aim, Leeway
from ...constraints.tracker import Position, Tracker
from ...search.task import Task
from .choices import Chooser
from .ranking import Ranked
from .text import ReplyRules, Text, report

_NEAR, _FARTHEST = 80, 96  # tokens: before a limit, where a text may have to go back; and how far
_FILLER = b" and" * 60  # a text that has no room for it is near a limit too
_EARLIER = 12  # places at which a token is tried, to see if only the length is against it
_MAX_LOOPS = 8  # that are cut in one text
_LONG_LOOP, _CHEAP = 32, 8.0  # tokens; and the nats of an exit before a loop, above which it is cut where it stands
_SIGN_OF_LOOP, _PERIOD = 6, 64  # tokens at a text's end that it has had before, and how long ago at most


class Limits:
    """It changes nothing among the ``settled`` tokens."""

    def __init__(self, task: Task, tracker: Tracker, chooser: Chooser, rules: ReplyRules) -> None:
        self._task, self._tracker, self._chooser, self._rules = task, tracker, chooser, rules
        self._vocabulary = task.program.vocabulary
        # If not even a format fits, it has no end to plan for.
        self._plans_end = task.program.traits.plans_end and (
            tracker.aim is not Aim.CLEAN or tracker.first.status.closed
        )
        self._taken = 0  # each exit lies after the last, or the text could go round for ever
        self._near, self._loops = False, 0

    def hold(self, main: Text, end: int, settled: int, recheck: bool) -> int:
        """How many of the first ``end`` tokens no exit would take back."""
        if not self._plans_end:
            return end
        tracker, position = self._tracker, main.position
        if recheck:
            known = main.positions[settled].completion
            self._near = tracker.room(position) - len(known.tokens if known else ()) < _NEAR
            self._near |= position.status.in_text and tracker.constraint.advance(position.state, _FILLER) is None
        if self._near:
            floor = max(settled, end - 1 - 8 * recheck)
            free = _exits(tracker, main, -1).first_free(range(end, floor, -1)) if end > floor else None
            end = min(end, max(free.at if free else settled, len(main.tokens) - _FARTHEST))
        return min(end, _loop_end(main.tokens, 2) or end)

    def instead(self, ranking: Ranked, wants_end: bool, settled: int) -> Text | None:
        """For a text whose next token is refused."""
        tracker, main, first = self._tracker, ranking.text, ranking.first
        position, status = main.position, main.status
        if status.forced.strip():  # a space at its end is left to begin the model's next word
            space = b" " * (self._vocabulary.drops_first_space and not main.tokens)
            return self._forcing(main, self._vocabulary.spell_bytes(space + status.forced.rstrip(b" ")) or ())
        after = tracker.advance(position, first)
        full = not after and self._plans_end and status.in_text and self._is_full(main, first)
        if full and (way := self._exit(ranking, settled, True)):
            return self._taking(main, way, False)
        ways_on = [position, *(one.position for one in ranking.choices[:3])]
        if not main.guarded and not any(map(tracker.completion, ways_on)):
            return self.from_dead_end(main, settled)
        if wants_end and not status.missing and not status.satisfied and (rest := tracker.shortest(position)):
            if not tracker.invents(rest):
                return self._forcing(main, (*rest.tokens, *tracker.ends[:1]))
            return self._forcing(
                main, tuple(itertools.takewhile(lambda one: not self._chooser.is_word(one), rest.tokens))
            )
        if main.guarded and (full or (after and not tracker.completion(after))):
            late = after is not None and tracker.is_late(after)
            main = main._replace(cut=main.cut or late, overtime=main.overtime + 1)
            return self._vetoed(ranking._replace(text=main), late, settled)
        return None

    def at_limit(self, main: Text, settled: int) -> Text:
        """For a text that has used all its tokens."""
        tracker, floor = self._tracker, max(settled, self._taken)
        if tracker.may_end(main.status) and ((over := self._is_over(main.position)) or not self._plans_end):
            return main._replace(done=True, cut=main.cut or not over)
        if self._plans_end and not main.guarded and (short := self._before_loop(main, floor, _SIGN_OF_LOOP)):
            return short
        main = main._replace(cut=True)
        if self._plans_end and (way := _exits(tracker, main, -1).best(floor)):
            return self._taking(main._replace(guarded=True), way, True)
        return self.from_dead_end(main, settled)

    def from_loop(self, main: Text, settled: int) -> Text | None:
        """Only the limit shows that a loop would not have ended. Once it has, the next is not waited for."""
        return self._before_loop(main, max(settled, self._taken), _LONG_LOOP) if self._loops else None

    def _before_loop(self, main: Text, floor: int, min_length: int) -> Text | None:
        """If the text ends in a loop: its first round, with the array, number or string closed there."""
        end = _loop_end(main.tokens, 3)
        if not end or len(main.tokens) - (end := max(end, floor)) < min_length or self._loops >= _MAX_LOOPS:
            return None
        short = main.until(end)._replace(steered=True)
        exits = _exits(self._tracker, short, main.tokens[end])
        way = exits.best(max(floor, end - _EARLIER))
        if not way or way.cost >= _CHEAP:
            later = range(end, min(end + _PERIOD, len(main.tokens))) if short.status.in_text else range(0)
            if way := _exits(self._tracker, main, -1).first_free(later):  # the round's sentence ends there
                short, end = main.until(way.at)._replace(steered=True), way.at
            way = way or exits.here()
        self._taken, self._loops = end + 1, self._loops + 1
        return (
            self._taking(short, way, False)
            if way
            else short._replace(guarded=bool(self._tracker.completion(short.position)))
        )

    def from_dead_end(self, main: Text, settled: int) -> Text:
        """A start of the text that has a completion. It looks back in growing steps, since a failure takes long."""
        tracker, positions = self._tracker, main.positions
        places = (len(main.tokens) - back for back in itertools.accumulate(step // 2 for step in itertools.count(1)))
        ends = (at for at in itertools.takewhile(lambda at: at > settled, places) if tracker.completion(positions[at]))
        text = main.until(next(ends, settled))
        stuck = main.guarded or (text.tokens == main.tokens and text.status.reaches(tracker.aim))
        report(self._task, "Back from a dead end", len(text.tokens), text, main)
        return text._replace(guarded=True, done=stuck or text.position.length >= tracker.max_tokens)

    def _vetoed(self, ranking: Ranked, late: bool, settled: int) -> Text:
        """For a guarded text whose next token leaves no room for its completion."""
        tracker, main = self._tracker, ranking.text
        word = self._vocabulary.spell_bytes(b" a") or (0,)
        after = tracker.advance(main.position, word[0]) if main.status.in_text and not late else None
        if after and tracker.completion(after):  # there is room, so the model can go on to a better place
            return main
        if self._plans_end and (way := self._exit(ranking, settled, not late)):
            return self._taking(main, way, late)
        if not main.status.in_text or not (rest := tracker.shortest(main.position)):
            return main
        # The model would only write marks, or glue its words together.
        return main.forcing((*rest.tokens, *tracker.ends[:1]) if main.status.closed else rest.tokens[:1])

    def _exit(self, ranking: Ranked, settled: int, in_string: bool) -> Exit | None:
        exits = _exits(self._tracker, ranking.text, ranking.first, ranking)
        return exits.best(max(settled, self._taken), in_string)

    def _taking(self, main: Text, way: Exit, to_end: bool) -> Text:
        """Unless it goes ``to_end``, it closes only what is open, and the model writes the rest."""
        text, rest = main.until(way.at), way.completion
        report(self._task, "At the limit", way.at, text, main)
        self._taken = way.at + len(way.head) + 1
        if not way.invents and (to_end or text.status.closed or not rest.data):
            return text.forcing((*way.head, *rest.tokens, *self._tracker.ends[:1]))
        return text._replace(forced=(*text.forcing(way.head).forced, self._vocabulary.starting(rest.data[:1])))

    def _forcing(self, main: Text, tokens: tuple[int, ...]) -> Text | None:
        """None unless the first of them is legal."""
        after = self._tracker.advance(main.position, tokens[0], Leeway.FORCED) if tokens else None
        early = after and after.ended and after.length <= self._task.options.min_new_tokens
        return main.forcing(tokens) if after and not early else None

    def _is_full(self, main: Text, token: int) -> bool:
        """Whether the token is refused for the text's length: it would have been legal a little earlier."""
        tracker, earlier = self._tracker, main.positions[-_EARLIER:-1]
        if tracker.blame(main.position, [self._task.prompt[-1], token]) is not None:  # it is refused anywhere
            words = (one for one in reversed(main.tokens[-_EARLIER:]) if self._vocabulary.pieces[one][:1] == b" ")
            token = next(filter(self._chooser.is_word, words), token)
            if tracker.advance(main.position, token) or tracker.blame(main.position, [token, token]) is not None:
                return False
        return any(
            tracker.advance(one, token)
            for one in itertools.takewhile(lambda one: one.status.in_text, reversed(earlier))
        )

    def _is_over(self, position: Position) -> bool:
        """Whether nothing could follow."""
        return all(self._tracker.constraint.advance(position.state, bytes([byte])) is None for byte in range(9, 128))


def _exits(tracker: Tracker, text: Text, following: int, ranking: Ranked | None = None) -> Exits:
    marks = [*(choice.mark for choice in text.choices), ranking.mark if ranking else None]
    return Exits(tracker, (*text.tokens, following), text.positions, marks)


def _loop_end(tokens: tuple[int, ...], rounds: int) -> int:
    """If the text ends in at least so many rounds of the same tokens, where the first of those ends. Else 0."""
    tail = "".join(map(chr, tokens[-_SIGN_OF_LOOP - _PERIOD :]))
    if len(tail) <= _SIGN_OF_LOOP or (found := tail.rfind(tail[-_SIGN_OF_LOOP:], 0, -1)) < 0:
        return 0
    period, end = len(tail) - _SIGN_OF_LOOP - found, len(tokens)
    while end > period and tokens[end - 1] == tokens[end - 1 - period]:
        end -= 1
    return end if len(tokens) - end >= (rounds - 1) * period else 0
