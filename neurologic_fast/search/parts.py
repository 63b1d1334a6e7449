"""A reply has up to three parts: a thought, words, and calls of tools."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from ..constraints.program import Program

Part = Literal["reasoning", "text", "arguments", "nothing"]
CALL_ID = "i7d8i9d0x"  # stands for a call's id in the texts of a form


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON

    def as_json(self) -> dict[str, Any]:
        """As in OpenAI's API."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Parts(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple[ToolCall, ...] = ()

    def extended(self, part: Part, text: str) -> "Parts":
        """Arguments are those of the last call."""
        if part == "reasoning":
            return self._replace(reasoning=text.strip())
        if part == "text":
            return self._replace(text=text)
        if part == "nothing":
            return self
        *earlier, last = self.calls
        return self._replace(calls=(*earlier, last._replace(arguments=last.arguments + text.lstrip())))

    @property
    def size(self) -> int:
        return len(self.reasoning) + len(self.text) + sum(1 + len(call.arguments) for call in self.calls)


class Thinking(NamedTuple):
    """For a model that may think first."""

    limit: int  # tokens of the thought, with its marks
    total: int  # of the thought and the answer
    bans: Program  # those that hold in the thought too


class ParameterForm(NamedTuple):
    """For a model that writes each argument between marks of its own, and not a JSON object."""

    before_value: str
    after_value: str
    before_next_key: str
    without_any: str  # what follows the name of a call that has no arguments
    quote: str = ""  # around a string, which has escapes only if this is one of Python's


class CallForm(NamedTuple):
    """A call is ``opening``, the name, ``middle``, the arguments and ``closing``."""

    opening: str
    middle: str
    closing: str
    joint: str | None  # from one call's arguments to the next one's name, if the model can make several
    parameters: ParameterForm | None = None  # if the arguments are no JSON object
    variants: tuple[tuple[str, str], ...] = ()  # other pairs of an opening and a middle
    signs: tuple[str, ...] = ()  # with which a reply of calls begins, if the opening's first token is no such sign


class ToolUse(NamedTuple):
    form: CallForm
    programs: Mapping[str, Program]  # for the arguments of each tool that may be called
    bans: Program  # what holds for words beside a call, and for a string outside JSON
    required: bool
    parallel: bool
    write: Callable[[Any], Any]  # the strategy for a task of arguments
    mark: str | None  # what begins a call in the middle of a text, if anything does
    without_tools: Callable[[str], list[int]]  # the prompt, with that hint, that lists no tools and wants no thought
