"""What the strategies for speech share."""

from typing import NamedTuple

from ...engine.calls import Calls, Search, Value

SILENT = 0.6  # the probability of no speech above which OpenAI's Whisper doubts a transcript


class Marks(NamedTuple):
    """What they need to know of a Whisper model."""

    previous: int  # opens a text that came before the audio, which is how Whisper is told of a word
    no_speech: int  # follows the start id if it hears none
    context: int  # the most tokens of its decoder


def unstreamed(calls: Calls[Value]) -> Calls[Value]:
    """The same calls, for a text that may still be changed, so that no stream shows it."""
    answer = None
    while True:
        try:
            call = calls.send(answer)
        except StopIteration as end:
            return end.value
        answer = yield call._replace(final=False) if isinstance(call, Search) else call
