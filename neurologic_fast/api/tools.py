"""``tools`` and ``tool_choice``, in OpenAI's shapes."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..common import limits
from ..constraints.program import Program
from ..constraints.vocabulary import Vocabulary
from ..errors import ConstraintError, InputError
from ..search.options import flag
from ..search.parts import CallForm

TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
_NAME = re.compile(r"[\w.:/-]{1,128}")
_TAG = re.compile(r"<[^<>\s=]+[>=]|\[[A-Z_]+\]")
_OPEN_KEYS = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"}


class ToolChoice(NamedTuple):
    tools: list[dict[str, Any]]  # that the prompt lists
    names: list[str]  # that may be called
    required: bool
    parallel: bool


def tool_choice_of(given: Mapping[str, Any]) -> ToolChoice | None:
    """None if no call can be made."""
    tools, choice, parallel = map(given.get, TOOL_FIELDS)
    parallel = parallel is None or flag("parallel_tool_calls", parallel)
    if not isinstance(tools, list | tuple | None):
        raise InputError(f"tools must be a list, not {tools!r:.60}")
    limits.check("the number of tools", len(tools or ()), limits.TOOLS)
    tools = list(map(_checked_tool, tools or ()))
    names = [tool["function"]["name"] for tool in tools]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"tools has {twice[0]!r} twice")
    if choice == "none" or (not tools and choice in (None, "auto")):
        return None
    if not tools:
        raise InputError("tool_choice asks for a call, but there are no tools")
    if choice in (None, "auto", "required"):
        return ToolChoice(tools, names, choice == "required", parallel)
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        if isinstance(allowed, Mapping) and allowed.get("mode") in ("auto", "required") and allowed.get("tools"):
            return ToolChoice(
                tools, [_named(one, names) for one in allowed["tools"]], allowed["mode"] == "required", parallel
            )
    return ToolChoice(tools, [_named(choice, names)], True, False)


def argument_programs(choice: ToolChoice, bans: Program) -> dict[str, Program]:
    programs = {}
    for function in (tool["function"] for tool in choice.tools if tool["function"]["name"] in choice.names):
        schema = {"type": "object"} | function["parameters"]
        if not schema.get("properties") and not schema.get("required") and _OPEN_KEYS.isdisjoint(schema):
            schema["additionalProperties"] = False
        try:
            programs[function["name"]] = bans.with_schema(schema)
        except InputError as error:
            raise type(error)(f"the parameters of the tool {function['name']!r}: {error}") from None
    return programs


def call_mark(form: CallForm, vocabulary: Vocabulary) -> tuple[str | None, int | None]:
    """The tag that begins a call, if there is one, and its token if it has one of its own."""
    if form.signs:
        return None, None
    opening = form.opening.lstrip()
    first = vocabulary.encode(opening)[0]
    if first in vocabulary.special or _TAG.fullmatch(vocabulary.shown([first])):
        return vocabulary.shown([first]), first
    return (found[0] if (found := _TAG.match(opening)) else None), None


def _checked_tool(tool: Any) -> dict[str, Any]:
    """A Python function is described by its signature and docstring, as in transformers."""
    if callable(tool):
        from transformers.utils import get_json_schema

        try:
            tool = get_json_schema(tool)
        except Exception as error:  # it has errors of its own
            raise InputError(f"a function among tools cannot be described: {error}") from None
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise InputError(f"only tools of the type 'function' are supported, not {tool!r:.80}")
    function = tool.get("function", tool)
    if not isinstance(function, Mapping) or not _NAME.fullmatch(str(function.get("name") or "")):
        raise InputError(f"each of tools needs a function with a name of letters, digits and _.:/-, not {tool!r:.80}")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    parameters = parameters.model_json_schema() if hasattr(parameters, "model_json_schema") else parameters
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise ConstraintError(f"the parameters of the tool {function['name']!r} must be the schema of an object")
    own = {"name": str(function["name"]), "description": function.get("description") or "", "parameters": parameters}
    try:
        return {"type": "function", "function": json.loads(json.dumps(own))}
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the tool {function['name']!r} is not JSON: {error}") from None


def _named(choice: Any, names: list[str]) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise InputError(
            f"tool_choice must be 'auto', 'none', 'required', a function or allowed_tools, not {choice!r:.80}"
        )
    if function["name"] not in names:
        raise InputError(f"tool_choice names {function['name']!r:.60}, which is not among tools")
    return function["name"]
