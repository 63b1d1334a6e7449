"""A format, a count or a ban never changes what the model meant, and the hint never reaches the text."""

import decimal
import enum
import json
import re
from typing import Annotated

import pydantic
import pytest
import torch
from scripted import Scripted

from neurologic_fast import (
    AtMost,
    BitmaskMatcher,
    ConstraintError,
    ConstraintProcessor,
    Constraints,
    InputError,
    Regex,
    apply_token_bitmask,
)
from neurologic_fast.api.hints import hint_for

TEXT, WHOLE, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
CITIES = ["Oslo", "Lima", "Cairo", "Paris", "Rome", "Tokyo", "Delhi", "Quito", "Berlin", "Madrid", "Vienna", "Dublin"]
NUMBERS = [
    (-33.9, NUMBER | {"minimum": -90, "maximum": 90}),
    (2.5, NUMBER | {"exclusiveMinimum": 2}),
    (7.2, NUMBER | {"minimum": 2, "maximum": 7.25}),
    (19.99, NUMBER | {"multipleOf": 0.01}),
    (1234567890123456789, WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1}),
]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def chat(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def model(smol):
    return Scripted(smol.tokenizer)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"preset": "fast", "num_beams": 1}], ids=str)
@pytest.mark.parametrize(("value", "schema"), NUMBERS[:2])
def test_a_real_model_copies_a_bounded_number(smol, value, schema, options):
    out = smol.generate(
        (json.dumps({"x": value}) + "\n") * 3, json_schema=record(x=schema), max_new_tokens=16, **options
    )
    assert json.loads(out.text) == {"x": value} and out.satisfied


@pytest.mark.parametrize(("value", "schema"), [*NUMBERS, (5e-07, NUMBER | {"maximum": 1}), (2.0, WHOLE)])
def test_a_number_keeps_its_digits(model, value, schema):
    out = model.generate(text := json.dumps({"x": value}), json_schema=record(x=schema))
    assert (out.text, out.satisfied) == (text, True)


@pytest.mark.parametrize("limit", [32, 200])
@pytest.mark.parametrize(("value", "schema"), NUMBERS)
def test_the_adapters_allow_each_token_of_it(smol, value, schema, limit):
    constraints, vocab = Constraints(smol.tokenizer, json_schema=record(x=schema)), len(smol.tokenizer)
    processor, matcher = (
        ConstraintProcessor(constraints, prompt_length=1, max_new_tokens=limit),
        BitmaskMatcher(constraints, max_new_tokens=limit),
    )
    tokens, bitmask = (
        smol.tokenizer(json.dumps({"x": value}))["input_ids"],
        torch.zeros(1, vocab // 32, dtype=torch.int32),
    )
    for at, token in enumerate(tokens):
        matcher.fill_next_token_bitmask(bitmask)
        apply_token_bitmask(logits := torch.zeros(1, vocab), bitmask)
        assert logits[0, token] == processor(torch.tensor([[1, *tokens[:at]]]), torch.zeros(1, vocab))[0, token] == 0
        assert matcher.accept_token(token)


def test_the_processor_keeps_every_legal_token(smol):
    tokens, scores = smol.tokenizer('{"x": "')["input_ids"], torch.randn(1, len(smol.tokenizer))
    for rules in ({}, {"include": "dog"}):
        constraints = Constraints(smol.tokenizer, json_schema=record(x=TEXT), **rules)
        out = ConstraintProcessor(constraints, prompt_length=1, max_new_tokens=40)(torch.tensor([[1, *tokens]]), scores)
        assert out.isfinite().sum() > 45_000 and torch.equal(out[out.isfinite()], scores[out.isfinite()])


@pytest.mark.parametrize(
    "schema", [{"enum": [1234567890123456789]}, {"const": {"id": -(2**60)}}, WHOLE | {"minimum": 2**53 + 1}], ids=str
)
def test_a_number_that_would_lose_digits_is_refused(bpe, schema):
    with pytest.raises(ConstraintError, match=r"(enum|const|minimum) has -?\d{16,}.*2\^53"):
        Constraints(bpe, json_schema=schema)


def test_one_of_is_the_callers_own(model):
    out = model.generate(
        '{"name": "Ann", "age": 3}', json_schema={"oneOf": [record(name=TEXT), record(name=TEXT, age=WHOLE)]}
    )
    assert json.loads(out.text) == {"name": "Ann"} and out.satisfied


@pytest.mark.parametrize(
    ("item", "wanted"), [(TEXT, '["a b", "c d", "e"]'), (NUMBER, "[12, 34, 5]")], ids=["strings", "numbers"]
)
def test_a_value_stands_if_only_what_follows_it_is_refused(model, item, wanted):
    out = model.generate(wanted, json_schema={"type": "array", "items": item, "maxItems": 2})
    assert json.loads(out.text) == json.loads(wanted)[:2]


def test_keys_never_repeat(model):
    schema = {"type": "object", "additionalProperties": WHOLE, "minProperties": 4}
    out = model.generate('{"a": 1, "a": 1, "a": 1, "a": 1}', json_schema=schema, max_new_tokens=60)
    keys = json.loads(out.text, object_pairs_hook=lambda pairs: [key for key, _ in pairs])
    assert out.satisfied and len(set(keys)) == len(keys) >= 4


@pytest.mark.parametrize(
    ("day", "real"), [("2023-02-29", False), ("1900-02-29", False), ("0000-01-01", False), ("2000-02-29", True)]
)
def test_a_date_is_a_real_one(model, day, real):
    out = model.generate(f'"{day}"', json_schema=TEXT | {"format": "date"}, max_new_tokens=20)
    assert out.satisfied and pydantic.TypeAdapter(pydantic.PastDate | pydantic.FutureDate).validate_json(out.text)
    assert (json.loads(out.text) == day) == real


@pytest.mark.parametrize(
    "schema",
    [
        {"x-guidance": {"lenient": True}, "type": "integer", "not": {"const": 3}},
        {"x-guidance": {"coerce_one_of": True}, "oneOf": [WHOLE, {"type": "integer", "minimum": 2}]},
    ],
    ids=["lenient", "coerce_one_of"],
)
def test_llguidances_options_give_no_invalid_text(model, bpe, schema):
    out = model.generate("3", json_schema=schema, max_new_tokens=8)
    assert out.text != "3" or not out.satisfied
    with pytest.raises(ConstraintError) as caught:
        Constraints(bpe, json_schema={name: value for name, value in schema.items() if name != "x-guidance"})
    assert not re.search("lenient|coerce", str(caught.value))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_a_list_that_is_cut_says_so_and_invents_no_item(smol, options):
    schema = {"type": "array", "items": TEXT}
    out = smol.generate((json.dumps(CITIES) + "\n") * 3, json_schema=schema, max_new_tokens=20, **options)
    assert json.loads(out.text) == CITIES[: len(json.loads(out.text))] != [] and out.finish_reason == "length"


def test_at_any_limit_a_list_is_a_start_of_the_models(model):
    items = [{"city": city, "people": 1000 * at + 7} for at, city in enumerate(CITIES[:4])]
    for limit in range(22, 60, 3):
        schema = {"type": "array", "items": record(city=TEXT, people=WHOLE)}
        out = model.generate(json.dumps(items), json_schema=schema, max_new_tokens=limit)
        assert json.loads(out.text) == items[: len(json.loads(out.text))] != [] and out.finish_reason == "length", limit


@pytest.mark.parametrize("request_", [{"json_schema": TEXT | {"maxLength": 100}}, {"regex": '"?.{80,155}'}], ids=str)
def test_a_limit_on_characters_ends_with_a_sentence(model, request_):
    text = "A steel bottle for the road. It keeps drinks cold for a day, and hot for half of one. "
    out = model.generate(
        json.dumps(text + "It is made for the eco-conscious, who like to unwind in the woods at the end of the week."),
        **request_,
    )
    assert out.text.strip('"') == text.strip() and out.satisfied and out.finish_reason == "stop"


@pytest.mark.parametrize(
    ("loop", "schema"),
    [("[" + "1, " * 90 + "1]", {"type": "array"}), ("1" + "0" * 200, WHOLE)],
    ids=["array", "number"],
)
def test_a_loop_leaves_the_next_field_its_tokens(model, loop, schema):
    out = model.generate(
        f'{{"a": {loop}, "name": "Ann Lee"}}', json_schema=record(a=schema, name=TEXT), max_new_tokens=60
    )
    assert json.loads(out.text)["name"] == "Ann Lee" and len(out.token_ids) < 30


@pytest.mark.parametrize("loops", [False, True])
def test_an_ending_at_the_limit_follows_a_sentence_and_a_space(model, loops):
    wanted = " ".join(f"The dog runs to the park for {20 if loops else at} days." for at in range(30))
    for limit in range(150, 160, 3):
        out = model.generate(wanted, ends_with="Naomi waves.", max_new_tokens=limit, hint=False)
        assert out.text.endswith(" days. Naomi waves.")


def test_a_reply_that_may_have_a_hint_is_kept_from_looping(smol):
    prompt, rules = [{"role": "user", "content": "Hello"}], {"include": [AtMost(4, [Regex("q")])], "max_new_tokens": 40}
    model, wanted = Scripted(smol.tokenizer), "We go up the hill and down the hill. " * 3
    assert model.generate(wanted, prompt, **rules, hint=False).text == wanted
    assert model.generate(wanted, prompt, **rules).text.count("We go up the hill and down the hill") < 3


def test_kept_spans_that_the_ending_has_are_left_to_it(model):
    rules = {"keep": True, "regex": ".+", "min_words": 3, "max_sentences": 1, "ends_with": "<i><b>cat</b></i> wine,"}
    assert model.generate("near the wall", "the man <i><b>cat</b></i> \n", **rules, max_new_tokens=26).satisfied


def test_the_processors_last_token_undoes_no_phrase(bpe):
    prompt, own = bpe("the\n")["input_ids"], bpe("a 1 dog")["input_ids"]
    processor = ConstraintProcessor(
        Constraints(bpe, include=[Regex(r"\d"), "dog"]), prompt_length=len(prompt), max_new_tokens=len(own) + 1
    )
    left = processor(torch.tensor([prompt + own]), torch.zeros(1, len(bpe)))[0].isfinite().nonzero().flatten().tolist()
    assert bpe.eos_token_id in left and not any(bpe.decode([token])[0].isalnum() for token in left)


def test_the_keys_of_a_map_are_not_the_schemas(model, bpe):
    counts = pydantic.TypeAdapter(dict[str, int]).json_schema() | {"title": "Counts"}
    assert hint_for(chat("Count the fruit."), Constraints(bpe, json_schema=counts).__wrapped__) == "Answer as JSON."
    copied, own = '{"fruit": {"additionalProperties": 1}}', '{"fruit": {"apples": 3}}'
    assert model.generate(copied, chat("Count the fruit."), own, json_schema=record(fruit=counts)).text == own


@pytest.mark.parametrize(
    ("rules", "holds"),
    [
        ({"exclude": ["Sie Acme"]}, lambda text: "Sie Acme" not in text),
        ({"include": ["1"]}, lambda text: "1" in text),
        ({"exclude": [Regex(r"\d")]}, lambda text: text == "Kaufen Sie Acme heute."),
        ({"include": ["Acme"], "max_words": 4}, lambda text: text == "Kaufen Sie Acme heute."),
        ({"keep": ["Acme today"], "max_words": 3}, lambda text: len(text.split()) == 3),
    ],
    ids=range(5),
)
def test_rules_judge_the_text_with_its_kept_spans(t5, rules, holds):
    out = t5.generate("translate English to German: Buy Acme today.", **{"keep": ["Acme"]} | rules)
    assert out.satisfied and out.text.count("Acme") == 1 and holds(out.text), out.text


def test_a_hidden_stop_string_leaves_no_stump(model):
    out = model.generate("The capital of France is Paris.", min_words=6, stop=["Paris"], include_stop=False)
    assert (out.text, out.satisfied) == ("The capital of France is Paris", True)


def test_a_banned_word_is_not_respelled(smol):
    out = smol.generate("SKU PREMIUM-01\n" * 3 + "SKU", exclude=["premium"], max_new_tokens=8)
    assert not re.search(r"(?i)\bpr\w*[iu]m\b|\bprem", out.text), out.text


def test_a_phrase_keeps_its_inner_capitals_and_a_cut_text_says_so(model, smol):
    out = model.generate("HydraPEAK fits an Iphone.", include=["hydraPEAK", "iPhone"], max_new_tokens=60)
    assert out.text.startswith("hydraPEAK") and "iPhone" in out.text and "Iphone" not in out.text
    out = smol.generate(chat("Describe a steel bottle."), ["hydraPEAK", "iPhone"], max_new_tokens=16)
    assert "hydraPEAK" in out.text and "iPhone" in out.text and out.finish_reason == "length"


@pytest.mark.parametrize(
    ("prompt", "rules", "own", "recital"),
    [
        (
            "Write a reply to Dana.",
            {"include": ["Northwind Care"], "min_words": 8, "max_words": 60},
            "Dear Dana, we are sorry about the lid.\n\n|Northwind Care will send you another.",
            "Note: The response should be in 8 to 60 words, and include the words Northwind Care.",
        ),
        (
            "Rewrite this: we have 1,250 units.",
            {"keep": [Regex(r"\$?\d[\d,.]*\d")]},
            "We hold 1,250 units.|",
            " Please keep the quantity of 2,500 units unchanged.",
        ),
        (
            "Quote the line: less is more",
            {"keep": ["less is more"], "json_schema": record(quote=TEXT)},
            '{"quote": "less is more|"}',
            ' unchanged"}',
        ),
    ],
    ids=["a note", "a request", "a quote"],
)
def test_the_hint_is_not_recited(model, prompt, rules, own, recital):
    out = model.generate(own.partition("|")[0] + recital, chat(prompt), own.replace("|", ""), **rules)
    assert (out.text, out.satisfied) == (own.replace("|", ""), True)


def test_words_of_the_hint_that_the_caller_uses_too_are_no_recital(model):
    text = "Yes, the price of $40 is unchanged."
    assert model.generate(text, chat("Is the price of $40 unchanged?"), "No.", keep=["$40"]).text == text


DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"  # as some releases of pydantic write it


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Shirt(pydantic.BaseModel):
    tags: set[str]
    stock: dict[Colour, int]
    price: Annotated[decimal.Decimal, pydantic.WithJsonSchema({"anyOf": [NUMBER, TEXT | {"pattern": DECIMAL}]})]
    sizes: list[int] = pydantic.Field(json_schema_extra={"minItems": 2.0})


def test_pydantics_sets_maps_and_decimals(model):
    text = '{"tags": ["a", "b"], "stock": {"blue": 1, "red": 2}, "price": "9.50", "sizes": [1, 2]}'
    assert model.generate(text, json_schema=Shirt).text == text
    out = model.generate(
        text.replace('"b"', '"a"').replace("red", "pink").replace("9.50", "-"), json_schema=Shirt, max_new_tokens=70
    )
    tags = json.loads(out.text)["tags"]
    assert out.satisfied and Shirt.model_validate_json(out.text) and len(set(tags)) == len(tags)


@pytest.mark.parametrize(
    ("regex", "good", "bad"),
    [
        (r"\d+\Z", "12", "1a"),
        (r"a\b.*", "a b", "ab"),
        ("a{,3}", "aaa", "a{,3}"),
        ("a{2}+", "aa", "aaaa"),
        (r"\w+", "कम", "कमी"),
    ],
)
def test_a_format_is_in_pythons_dialect(model, regex, good, bad):
    assert model.generate(good, regex=regex).text == good
    out = model.generate(bad, regex=regex, max_new_tokens=12)
    assert out.satisfied and re.fullmatch(regex, out.text)


def test_a_posix_class_is_not_misread(bpe):
    with pytest.raises(InputError, match=r"\[:alpha:\]"):
        Constraints(bpe, regex="[[:alpha:]_]+")


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        ("a[max_tokens=3]: /.*/", "max_tokens"),
        ('a[stop="b"]: /.*/', "stop"),
        ("a: <[65]>", r"<\[65\]>"),
    ],
)
def test_lark_about_tokens_is_refused_by_name(bpe, rule, name, capfd):
    with pytest.raises(InputError, match=f"grammar.*{name}") as caught:
        Constraints(bpe, grammar=f"start: a\n{rule}")
    assert "backtrace" not in str(caught.value) + capfd.readouterr().err
    Constraints(bpe, grammar='start: "stop=" /<a>/ // max_tokens=3')


@pytest.mark.parametrize(
    "request_",
    [
        {"json_schema": {"const": "the secret"}},
        {"json_schema": record(a=TEXT, b={"enum": ["secret", ["the secret"]]})},
        {"regex": r"\d+ (top )?secret"},
        {"grammar": 'start: "the secret" | "secret"'},
    ],
    ids=str,
)
def test_a_format_whose_every_text_is_banned_is_a_contradiction(bpe, request_):
    with pytest.raises(ConstraintError, match=r"contradict.*the ban of 'secret'"):
        Constraints(bpe, exclude="secret", **request_)
    Constraints(bpe, exclude="secrets", **request_)


def test_only_the_models_own_keys_obey_bans(model):
    text = '{"the secret": 1}'
    assert model.generate(text, json_schema=record(**{"the secret": WHOLE}), exclude="secret").text == text
    out = model.generate(text, json_schema={"type": "object"}, exclude="secret", max_new_tokens=20)
    assert out.satisfied and "secret" not in out.text
