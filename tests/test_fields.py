"""x-constraints: rules for one value of a schema."""

import json
from typing import Literal

import pydantic
import pytest
from chat_forms import FORMS
from scripted import Scripted

from neurologic_fast import ConstraintError, Constraints
from neurologic_fast.constraints.check import check
from neurologic_fast.constraints.fields import Fields
from neurologic_fast.constraints.wording import schema_text
from support import format_judge

NOTE = "Ann ordered 1,250 red cups for the old café."


def rules(**given):
    return pydantic.Field(json_schema_extra={"x-constraints": given})


def text(**given):
    return {"type": "string", "x-constraints": given}


class Part(pydantic.BaseModel):
    label: str = rules(max_words=2)
    parts: list["Part"]


class Entry(pydantic.BaseModel):
    name: str
    description: str = rules(include=["kettle"], exclude=["perfect"], max_words=8)
    tags: list[str] = rules(span_of=NOTE)
    buyer: str | None = rules(span_of=True)
    quantity: int | None = rules(numbers_from=NOTE)
    part: Part


ENTRY = {
    "name": "Perfect Pour",
    "description": "A red kettle.",
    "tags": ["red cups", "old café"],
    "buyer": "man",
    "quantity": 1250,
    "part": {"label": "a lid", "parts": [{"label": "knob", "parts": []}]},
}


@pytest.fixture(scope="module")
def model(bpe):
    return Scripted(bpe)


def written(model, wanted, schema=Entry, **request):
    out = model.generate(
        json.dumps(wanted, ensure_ascii=False), json_schema=schema, **{"max_new_tokens": 260} | request
    )
    assert out.satisfied, out
    return json.loads(out.text), out


def test_a_value_that_keeps_its_rules_stands(model):
    value, out = written(model, ENTRY)
    assert value == ENTRY and out.matches == [(18, 26), (35, 43), (4, 7)]


@pytest.mark.parametrize(
    ("field", "wanted", "got"),
    [
        ("tags", ["Red cups", "an old café"], ["red cups", "old café"]),
        ("buyer", "unknown", None),
        ("quantity", 125, None),
    ],
)
def test_a_value_is_copied_or_null(model, field, wanted, got):
    assert written(model, ENTRY | {field: wanted})[0] == ENTRY | {field: got}


@pytest.mark.parametrize(
    ("given", "wanted", "start"),
    [
        ({"exclude": ["dog"], "max_words": 4}, "the old dog", "the old"),
        ({"include": ["cat"], "max_words": 5}, "the old dog", "the old dog"),
        ({"max_chars": 14}, "The old dog. It runs in the park.", "The old dog."),
    ],
)
def test_phrases_bans_and_lengths_hold_for_that_value_alone(model, given, wanted, start):
    schema = {"type": "object", "properties": {"a": {"type": "string"}, "b": text(**given)}, "required": ["a", "b"]}
    value, _ = written(model, {"a": wanted.upper(), "b": wanted}, schema, max_new_tokens=80)
    assert value["a"] == wanted.upper() and value["b"].startswith(start) and not format_judge.broken(given, value["b"])


def test_the_limit_on_tokens_leaves_room_for_later_fields(model):
    schema = {"type": "object", "properties": {"a": {"type": "string"}, "b": text(include="kettle", min_words=2)}}
    value, out = written(
        model, {"a": "the dog runs. " * 30, "b": "a"}, schema | {"required": ["a", "b"]}, max_new_tokens=48
    )
    assert "kettle" in value["b"] and len(out.token_ids) <= 48


def test_in_a_union_the_rules_are_those_of_the_branch(model):
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        says: str = rules(include="purr")

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]
        says: str = rules(include="woof")

    schema = pydantic.TypeAdapter(list[Cat | Dog]).json_schema()
    pets = [{"kind": "dog", "says": "woof"}, {"kind": "cat", "says": "purr"}]
    assert written(model, pets, schema)[0] == pets
    assert "woof" in written(model, [{"kind": "dog", "says": "purr"}], schema)[0][0]["says"]


def test_tuples_and_maps(model):
    pair = {"type": "array", "prefixItems": [text(exclude="cat"), text(exclude="dog")], "items": False}
    schema = {"type": "object", "additionalProperties": pair}
    assert written(model, {"k": ["dog", "cat"]}, schema)[0] == {"k": ["dog", "cat"]}
    assert not {"cat"} & set(written(model, {"k": ["a cat", "a"]}, schema)[0]["k"][0].split())


def test_the_check_does_not_trust_the_search(model, monkeypatch):
    monkeypatch.setattr(Fields, "_field", lambda *_: None)
    out = model.generate('["a", "a cat"]', json_schema={"type": "array", "items": text(exclude=["cat"])})
    assert out.unmet == ["json_schema: at $[1], x-constraints are not kept: the ban of 'cat'"]


def test_the_check_reads_numbers_by_their_value(bpe):
    program = Constraints(bpe, json_schema={"type": "number", "x-constraints": {"numbers_from": NOTE}}).__wrapped__
    assert [not check(program, number, "").unmet for number in ("1.25e3", "-1250.0", "125")] == [True, True, False]


@pytest.mark.parametrize(
    ("schema", "request_", "cause"),
    [
        (text(max_word=3), {}, "unknown key 'max_word'"),
        (text(max_words="3"), {}, "in x-constraints: max_words must be a whole number"),
        (text(ordered="yes"), {}, "ordered must be true or false"),
        (text(include="cat", exclude="cat"), {}, "in x-constraints: the constraints contradict"),
        (text(include="a cat"), {"exclude": "cat"}, "holds the banned 'cat'"),
        (text(allow="a cat"), {"exclude": "cat"}, "cannot lift the ban of 'cat'"),
        ({"type": "boolean", "x-constraints": {"include": "a"}}, {}, "are for strings"),
        ({"type": "string", "x-constraints": ["cat"]}, {}, "must be an object"),
    ],
)
def test_bad_rules_are_refused_by_name(bpe, schema, request_, cause):
    with pytest.raises(ConstraintError, match=cause):
        Constraints(bpe, json_schema={"type": "array", "items": schema}, **request_)


def test_a_prompt_has_words_in_place_of_the_rules(bpe):
    schema = {
        "properties": {"a": text(include=[["tea", "chai"]], exclude="perfect", max_words=8, span_of=NOTE + " tea")}
    }
    shown = json.loads(schema_text(Constraints(bpe, json_schema=schema).__wrapped__))["properties"]["a"]
    description = "Use the words: tea. At most 8 words. Copied word for word from the text."
    assert shown == {"type": "string", "description": description}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_tools_arguments_keep_them(form):
    model, asked = Scripted(form.tokenizer()), [{"role": "user", "content": "the old man in Oslo"}]
    parameters = {"type": "object", "properties": {"city": text(span_of=True, exclude="secret")}, "required": ["city"]}
    options = {
        "tools": [{"name": "weather", "parameters": parameters}],
        "max_thinking_tokens": 0,
        "max_new_tokens": 200,
    }
    out = model.generate(form.calls([("weather", {"city": "Oslo, Norway"})]), asked, tool_choice="required", **options)
    assert json.loads(out.tool_calls[0]["function"]["arguments"]) == {"city": "Oslo"} and out.satisfied
    assert "secret" not in model.tokenizer.decode(model.session.parse({"prompt": asked}, options).tasks[0].prompt)
