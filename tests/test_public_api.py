"""A program written against a release keeps working.

released/989ee05.json is what ``surface()`` gives at that commit: `python tests/test_public_api.py` prints it.
"""

import argparse
import dataclasses
import inspect
import json
from pathlib import Path

import pytest
import torch

import neurologic_fast
import neurologic_kernels
from neurologic_fast.integrations.cli.arguments import parser
from support.synthetic import byte_level_tokenizer, tiny_model

RELEASED = Path(__file__).parent / "released"


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in found
        if not one.name.startswith("_")
    ]


def describe(name, thing):
    """Signatures by dotted name; None for a member that is no function."""
    if not inspect.isclass(thing):
        return {name: parameters(thing) if callable(thing) else None}
    found = {f"{name} is a {base.__name__}": None for base in thing.__mro__[1:] if issubclass(base, Exception)}
    members = {*vars(thing), *getattr(thing, "__dataclass_fields__", ())}
    for member in members:
        value = getattr(thing, member, None)
        if not member.startswith("_") or member in ("__init__", "__call__", "__len__"):
            found[f"{name}.{member}"] = parameters(value) if inspect.isroutine(value) else None
    if hasattr(thing, "_fields"):  # callers may unpack it
        found[f"{name} unpacks to {', '.join(thing._fields)}"] = None
    return found


def known_names(call):
    """The keywords that hide behind ``**options``, from the message that refuses another."""
    with pytest.raises(neurologic_fast.InputError, match="Known: ") as refusal:
        call()
    return str(refusal.value).split("Known: ")[1].split(", ")


def surface():
    found = {}
    for package in (neurologic_fast, neurologic_kernels):
        for name in package.__all__:
            found |= describe(f"{package.__name__}.{name}", getattr(package, name))

    nf, tokenizer = neurologic_fast, byte_level_tokenizer()
    model = tiny_model("gpt2", len(tokenizer))
    decoder, constraints = nf.Decoder(model, tokenizer), nf.Constraints(tokenizer, "dog")
    matcher = nf.Matcher(constraints)
    state = matcher.start([[1]])
    with decoder.profile() as profile:
        pass
    roots = nf.ForkedCache(model, [[1]], slots=1, max_tokens=1).roots()
    for returned in (state, matcher.advance(state, torch.tensor([[[1]]])), roots):
        found |= describe(type(returned).__name__, type(returned))
    found |= {f"Profile.{field.name}": None for field in dataclasses.fields(profile)}
    for instance in (decoder, constraints, nf.BanList(["a"])):
        found |= {f"{type(instance).__name__}().{name}": None for name in vars(instance) if not name.startswith("_")}
    for what, call in {
        "generate": lambda: decoder.generate("a", zzz=1),
        "request": lambda: decoder.generate_batch([{"zzz": 1}]),
        "custom_generate": lambda: nf.custom_generate(tokenizer, zzz=1),
    }.items():
        found |= {f"{what}({name}=)": None for name in known_names(call)}

    (commands,) = (action for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, flags in {"": parser(), **commands.choices}.items():
        for action in flags._actions:
            for flag in action.option_strings or [action.dest]:
                kind = type(action).__name__  # a flag that may be repeated can still be given once
                for own in {kind, kind.replace("_AppendAction", "_StoreAction")}:
                    found[f"{command} {flag}: {own}, {action.nargs}, {action.required}"] = None
                found |= {f"{command} {flag} {choice}": None for choice in action.choices or ()}
    return found


def breaks(old, new):
    """Whether some call that fits the ``old`` parameters fails with the ``new`` ones, or means something else."""
    if old is None or new is None:
        return old != new
    positional = [one for one in old if one[1].startswith("POSITIONAL")]
    added = [one for one in new if one not in old]
    needed = any(default is None and not kind.startswith("VAR") for _, kind, default in added)
    return new[: len(positional)] != positional or any(one not in new for one in old) or needed


@pytest.mark.parametrize("release", sorted(RELEASED.glob("*.json")), ids=lambda path: path.stem)
def test_every_released_name_argument_and_flag_remains(release):
    released, now = json.loads(release.read_text()), surface()
    assert len(released) > 300
    assert [name for name in released if name not in now or breaks(released[name], now[name])] == []


def test_a_changed_signature_is_noticed():
    old = parameters(lambda a, b=1, *, c=2: None)
    assert not breaks(old, parameters(lambda a, b=1, d=0, *, e=0, c=2: None))
    for changed in (
        lambda a, b=1: None,
        lambda a, d=0, b=1, *, c=2: None,
        lambda a, b=2, *, c=2: None,
        lambda a, b=1, *, c=2, d: None,
    ):
        assert breaks(old, parameters(changed))


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(surface().items())) + "\n}")
