"""From a body to the fields and options that ``Decoder.generate`` takes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...api.files.requests import RequestFile
from ...common.text import Line, TextFile
from ...constraints.shape import SOURCES
from .bodies import LACKING, OURS, Body, NamedSchema, Prediction, StructuredOutputs, TextBody
from .errors import Refusal

_COLDEST = 1e-4  # a lower temperature is greedy, since logits divided by it may overflow
_LARGEST = 1 << 30  # of a number, so that none overflows a kernel's integers
_OWN_FORMS = ("glossary", "forest", "tools", "tool_choice", *SOURCES)  # not read as a request file's cells are


def fields_of(body: Body, top_k: int) -> dict[str, Any]:
    """All but the prompt. A glossary and a forest are still as JSON has them. ``top_k`` is the model's own."""
    for name, harmless in LACKING.items():
        if (value := getattr(body, name)) is not None and value not in harmless:
            raise Refusal(f"{name} is not supported", name, code="unsupported_parameter")
    if body.best_of not in (None, body.n or 1):
        raise Refusal("best_of is not supported, unless it equals n", "best_of", code="unsupported_parameter")
    if body.echo and not isinstance(body, TextBody):
        raise Refusal("echo goes with /v1/completions", "echo", code="unsupported_parameter")
    if body.max_tokens == 0 and not body.echo:
        raise Refusal("max_tokens must be at least 1, unless echo is true", "max_tokens")
    given = {name: value for name in OURS if (value := getattr(body, name)) not in (None, "")}
    given |= {name: "" for name in SOURCES if getattr(body, name) == ""}  # it allows nothing
    fields = given | _as_a_line({name: value for name, value in given.items() if name not in _OWN_FORMS})
    fields["exclude"] = [*fields["exclude"], *body.bad_words]
    fields |= {"stop": body.stop or None, "seed": body.seed and body.seed % 2**64}  # OpenAI's stop has no escapes
    fields.setdefault("include_stop", False)
    sources: dict[str, str] = {}
    for source, name, value in _other_names(body):
        if value is not None and fields.setdefault(name, value) != value:
            raise Refusal(f"{source} disagrees with {sources.get(name, name)}. Give one of them", source)
        sources |= {name: source} if value is not None else {}
    for name, value in fields.items():
        if name != "seed" and isinstance(value, int | float) and abs(value) > _LARGEST:
            raise Refusal(f"{sources.get(name, name)} is above the limit of {_LARGEST:,}", sources.get(name, name))
    return fields | _sampling(body, fields, top_k) | _template_variables(body, fields)


class _Line(TextFile):
    """A request file of one line, which was never on a disk."""

    def __init__(self, text: str) -> None:
        self.path, self.workbook, self._line = Path("body.jsonl"), None, Line(1, text)

    def lines(self) -> Iterator[Line]:
        yield self._line

    def note(self, line: int, text: str, kind: str | None = None) -> None:
        """A note would quote the request in the log."""


def _as_a_line(given: dict[str, Any]) -> dict[str, Any]:
    (entry,) = RequestFile(_Line(json.dumps(given | {"prompt": ""})))
    if entry.fault:
        raise Refusal(entry.fault)
    fields = entry.request | entry.request.get("options", {})
    return {name: value for name, value in fields.items() if name in OURS}


def _other_names(body: Body) -> Iterator[tuple[str, str, Any]]:
    """OpenAI's or vLLM's name, ours, and the value."""
    yield "max_tokens", "max_new_tokens", 1 if body.max_tokens == 0 else body.max_tokens
    yield "max_completion_tokens", "max_new_tokens", body.max_completion_tokens
    yield "min_tokens", "min_new_tokens", body.min_tokens
    text = body.prediction.content if isinstance(body.prediction, Prediction) else body.prediction
    yield "prediction", "prediction", "".join(part.text for part in text) if isinstance(text, list) else text
    yield "n", "num_return_sequences", body.n
    if (form := body.response_format) and form.type != "text":
        if form.type == "json_schema" and not form.json_schema:
            raise Refusal("response_format of type 'json_schema' needs a json_schema", "response_format")
        yield "response_format", "json_schema", _described(form.json_schema or NamedSchema())
    guided = StructuredOutputs(
        json=body.guided_json, regex=body.guided_regex, choice=body.guided_choice, grammar=body.guided_grammar
    )
    for name, outputs in (("structured_outputs.", body.structured_outputs), ("guided_", guided)):
        if outputs:
            yield f"{name}json", "json_schema", _schema(outputs.json_, f"{name}json")
            yield f"{name}json_object", "json_schema", {"type": "object"} if outputs.json_object else None
            yield f"{name}regex", "regex", outputs.regex
            yield f"{name}choice", "regex", outputs.choice and "|".join(map(re.escape, outputs.choice))
            yield f"{name}grammar", "grammar", outputs.grammar and _lark(outputs.grammar, f"{name}grammar")


def _described(named: NamedSchema) -> dict[str, Any]:
    """The model sees a description only in the schema."""
    if not named.description:
        return named.schema_
    texts = dict.fromkeys([named.description, str(named.schema_.get("description", ""))])
    return named.schema_ | {"description": " ".join(texts).strip()}


def _template_variables(body: Body, fields: dict[str, Any]) -> dict[str, Any]:
    names, given = ("continue_final_message", "add_generation_prompt"), fields.get("chat_template_kwargs") or {}
    own = {name: value for name in names if (value := getattr(body, name)) is not None}
    return {"chat_template_kwargs": given | own} if own else {}


def _schema(schema: dict[str, Any] | str | None, name: str) -> Any:
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except ValueError as error:
        raise Refusal(f"{name} is not JSON: {error}", name) from None


def _lark(grammar: str, name: str) -> str:
    """vLLM takes llama.cpp's GBNF too."""
    if not re.search(r"^\s*root\s*::=", grammar, re.MULTILINE):
        return grammar
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # it raises Exception itself
        raise Refusal(f"{name} is not GBNF: {error}", name) from None


def _sampling(body: Body, fields: dict[str, Any], top_k: int) -> dict[str, Any]:
    """Without a temperature it is greedy, like a decoder, unless another field makes sense only of samples."""
    if (body.temperature is not None and body.temperature < _COLDEST) or body.top_p == 0:
        return {"temperature": 0, "top_k": None}
    own_k = 0 if fields.get("top_k") == -1 else fields.get("top_k")  # vLLM's word for all tokens
    asked = body.temperature or (body.top_p or 1) < 1 or own_k or fields.get("min_p") or (body.n or 1) > 1
    do_sample = fields.get("do_sample", bool(asked) or None)
    top_p, own_k = None if body.top_p == 1 else body.top_p, top_k if own_k is None else own_k
    return {
        "do_sample": do_sample,
        "temperature": body.temperature,
        "top_p": top_p,
        "top_k": own_k if do_sample else None,
    }
