"""What stands around a model's thought. A vocabulary that has the tokens of one of these is taken to think so."""

from typing import NamedTuple


class ThoughtMarks(NamedTuple):
    """With channels, as in gpt-oss, the thought and the answer are each a message with a header."""

    start: str
    end: str
    label: str = ""  # follows the start
    message_start: str = ""
    answer_header: str = ""
    message_ends: tuple[str, ...] = ()

    @property
    def opening(self) -> str:
        return self.start + self.label

    @property
    def closing(self) -> str:
        return self.end + self.message_start

    @property
    def tokens(self) -> set[bytes]:
        return {name.encode() for name in (self.start, self.end, *self.message_ends)}


CHANNELS = ThoughtMarks(
    start="<|channel|>",
    end="<|end|>",
    label="analysis<|message|>",
    message_start="<|start|>assistant",
    answer_header="<|channel|>final<|message|>",
    message_ends=("<|return|>", "<|call|>", "<|end|>"),
)
THOUGHT_MARKS = (
    CHANNELS,
    ThoughtMarks("<|channel>", "<channel|>", "thought\n"),  # Gemma 4
    ThoughtMarks("<think>", "</think>"),
)
