"""What a stream has yet to send of a choice."""

from typing import Any

from ...api.result import Result
from ...search.parts import Parts, ToolCall

Json = dict[str, Any]


def parts_of(result: Result) -> Parts:
    calls = tuple(ToolCall(call["id"], **call["function"]) for call in result.tool_calls)
    return Parts(result.reasoning or "", result.text, calls)


class Deltas:
    def __init__(self) -> None:
        self._sent = {"reasoning_content": 0, "content": 0}  # characters
        self._arguments: list[int] = []  # the same, for each call that has been announced

    def since_last(self, parts: Parts) -> list[Json]:
        """In the form of a chat's ``delta``, each with one part."""
        deltas: list[Json] = []
        for name, text in (("reasoning_content", parts.reasoning), ("content", parts.text)):
            if piece := text[self._sent[name] :]:
                self._sent[name] = len(text)
                deltas.append({name: piece})
        for index, call in enumerate(parts.calls):
            if index == len(self._arguments):
                self._arguments.append(0)
                deltas.append({"tool_calls": [{"index": index, **call._replace(arguments="").as_json()}]})
            if piece := call.arguments[self._arguments[index] :]:
                self._arguments[index] = len(call.arguments)
                deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        return deltas
