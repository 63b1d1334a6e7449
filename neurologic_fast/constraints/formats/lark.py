"""What is read from a grammar in Lark's syntax before llguidance compiles it."""

import contextlib
import json
import re

from ...common import limits
from ...errors import ConstraintError
from ..vocabulary import Vocabulary
from .depth import check_depth
from .grammar import Grammar
from .schema import Schema

_LEXEME = re.compile(
    r'(?P<comment>(?://|#).*)|(?P<string>"(?:\\.|[^"\\\n])*+"?)|(?P<regex>/(?:\\.|[^/\\])++/?)|(?P<json>%json\s*(?=\{))'
    r"|(?P<token><[^<>\s]+>)|(?P<attribute>(?:max_tokens|stop|stop_capture|temperature)(?=\s*=))"
    r"|(?P<name>[A-Za-z_][\w-]*+)(?P<defined>(?:::_|\.\d+)?\s*+(?:\[[^\[\]]*+\]\s*+)?:(?!:))?"
)
_LITERAL_RUN = re.compile(r"(?<!\\)[\w<>=: ]{2,}")
_LITERALS = 64
_NO_FORCING = '\n%llguidance {"no_forcing": true}'  # or it follows a recursion that has no end for ever


def lark_grammar(vocabulary: Vocabulary, text: str) -> Grammar:
    from llguidance import LLMatcher

    references: dict[str, list[str]] = {"": [], "start": []}
    rule, literals, at = "", list[str](), 0
    while found := _LEXEME.search(text, at):
        at = found.end("name") if found["name"] else found.end()
        if name := found["token"] or found["attribute"]:
            raise ConstraintError(f"grammar has {name:.40}, which is about tokens. A grammar here is about text alone")
        if found["json"]:
            try:
                schema, at = json.JSONDecoder().raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                raise ConstraintError(f"grammar has a %json that is not JSON: {error}") from None
            Schema(schema, lambda _: None)
        elif found["string"]:
            with contextlib.suppress(ValueError):
                literals.append(json.loads(found["string"]))
        elif found["regex"]:
            literals += _LITERAL_RUN.findall(found["regex"])
        elif found["defined"]:
            references.setdefault(rule := found["name"], [])
        elif found["name"]:
            references[rule].append(found["name"])
    check_depth("grammar", references, limits.GRAMMAR_DEPTH, limits.RECURSIVE_PARTS)
    terminals = {name: inner for name, inner in references.items() if name.isupper()}
    check_depth("the terminals of grammar", terminals, limits.GRAMMAR_DEPTH, limits.GRAMMAR_DEPTH)
    shortest = sorted(dict.fromkeys(filter(None, literals)), key=len)[:_LITERALS]
    steps = [one.encode(errors="replace") for one in shortest]
    return Grammar(vocabulary, "grammar", LLMatcher.grammar_from_lark(text + _NO_FORCING), steps)
