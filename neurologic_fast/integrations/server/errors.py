"""OpenAI's error bodies."""

import difflib
import json
import logging
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import Response

from ...errors import DeadlineError, InputError, LimitError, NoMemoryError

_log = logging.getLogger("uvicorn.error")
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Refusal(InputError):
    """``param`` is the field at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(self.body, self.status, headers)


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since a message may quote half of a surrogate pair."""
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")


def refusal_of(error: Exception) -> Refusal:
    """A fault of the server's own is logged, without its message, which may quote a prompt."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, NoMemoryError):
        return Refusal(str(error), status=503, code="out_of_memory")
    if isinstance(error, DeadlineError):
        return Refusal(str(error), code="compile_timeout")
    if isinstance(error, InputError):
        too_long = isinstance(error, LimitError) and "the model's context" in str(error)
        return Refusal(str(error), code="context_length_exceeded" if too_long else None)
    _log.error("A request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return Refusal(f"the server failed with {type(error).__name__}. Its log says where", status=500)


def invalid_body(faults: Sequence[Mapping[str, Any]], known: Sequence[str]) -> Refusal:
    """From pydantic's list. Of a union's faults, the deepest is about the form that was meant."""
    own = [fault for fault in faults if fault["loc"][:2] == faults[0]["loc"][:2]]
    fault = max(own, key=lambda fault: len(fault["loc"]))
    if fault["type"] == "json_invalid":
        return Refusal(f"the body is not JSON: {fault['ctx']['error']}, at character {fault['loc'][1]}")
    if len(fault["loc"]) < 2:
        return Refusal("the body must be a JSON object, sent with Content-Type: application/json")
    path = [
        str(part)
        for part in fault["loc"][1:]
        if not str(part).startswith(("list[", "dict[", "function-")) and part != "str"
    ]
    param = ".".join(path)[:200]
    if fault["type"] != "extra_forbidden":
        return Refusal(f"{param}: {fault['msg'].removeprefix('Value error, ')}", param)
    close = difflib.get_close_matches(param, known, 1, 0.8)
    return Refusal(f"unknown field {param!r}" + "".join(f". Did you mean {name!r}?" for name in close), param)
