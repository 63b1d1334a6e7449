"""What the model meant by a token between the values of a format, where that token cannot stand."""

from ...constraints.tracker import Tracker
from .ranking import Ranked
from .text import Text

_AFTER_NUMBER = [b",", b"}", b"]"]
_FOLLOWERS = {b"{": [b'"'], b"[": [b'"', b'{"', b"{"]}


def with_value_ended(tracker: Tracker, ranking: Ranked) -> Text | None:
    """The model has ended a string or a number, and only what it would write next is refused. The value stands."""
    main, vocabulary = ranking.text, tracker.program.vocabulary
    piece, last = vocabulary.pieces[ranking.first], vocabulary.pieces[main.tokens[-1]] if main.tokens else b""
    heads = [piece[: piece.find(b'"') + 1]] if main.status.in_text else []
    if not main.status.in_text and last[-1:].isdigit() and (piece[:1] in _AFTER_NUMBER or piece[:1].isspace()):
        heads = _AFTER_NUMBER
    tokens = []
    for head in filter(None, heads):
        after = tracker.advanced(main.position, vocabulary.spell_bytes(head) or ())
        if after and not after.status.in_text and tracker.completion(after):
            tokens += vocabulary.starting(head)
    return main._replace(forced=(tokens,)) if tokens else None


def with_joined_bracket(tracker: Tracker, ranking: Ranked, settled: int, hinted: bool) -> Text | None:
    """A model writes a bare bracket only before a line break. Denied that, it is lost, and escapes its quotes.

    So the bracket takes the next mark into its token. After a hint a brace does so at once, which saves two passes.
    """
    main, pieces = ranking.text, tracker.program.vocabulary.pieces
    if main.status.in_text:
        return None
    if ranking.refused and pieces[ranking.first].isspace() and len(main.tokens) > settled:
        return _joined(tracker, main.until(len(main.tokens) - 1), pieces[main.tokens[-1]])
    best = pieces[ranking.choices[0].token] if ranking.choices else b""
    return _joined(tracker, main, best) if hinted and best.endswith(b"{") else None


def _joined(tracker: Tracker, text: Text, bracket: bytes) -> Text | None:
    for follower in _FOLLOWERS.get(bracket[-1:], ()):
        tokens = tracker.program.vocabulary.spell_bytes(bracket + follower) or ()
        after = tracker.advance(text.position, tokens[0]) if len(tokens) == 1 else None
        if after and (not text.guarded or tracker.completion(after)):
            return text.forcing(tokens)
    return None
