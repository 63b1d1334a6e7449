"""What the strategies for speech share."""

from typing import NamedTuple

SILENT = 0.6  # the probability of no speech above which OpenAI's Whisper doubts a transcript


class Marks(NamedTuple):
    """What they need to know of a Whisper model."""

    previous: int  # opens a text that came before the audio, which is how Whisper is told of a word
    no_speech: int  # follows the start id if it hears none
    context: int  # the most tokens of its decoder
