"""Make a Hugging Face model include some phrases and avoid others: fast NeuroLogic A*esque decoding."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import ConstraintError, ForestError, InputError, LimitError, ModelError

if TYPE_CHECKING:
    from .api.cache import ForkedCache
    from .api.decoder import Decoder
    from .api.glossary import Glossary
    from .api.result import Result
    from .constraints.banlist import BanList
    from .constraints.compiled import Constraints
    from .constraints.formula import AtLeast, AtMost, Not, Pattern, Regex
    from .constraints.inflect import inflections
    from .constraints.lazy.wordlist import WordList
    from .constraints.matcher import Matcher
    from .forest.graph import Forest
    from .integrations.adapters.bitmask import BitmaskMatcher, apply_token_bitmask
    from .integrations.adapters.generate import custom_generate
    from .integrations.adapters.processor import ConstraintProcessor
    from .plugins.scorer import Scorer
    from .plugins.verifier import Verifier

__version__ = "0.1.0"
__all__ = [
    "AtLeast",
    "AtMost",
    "BanList",
    "BitmaskMatcher",
    "ConstraintError",
    "ConstraintProcessor",
    "Constraints",
    "Decoder",
    "Forest",
    "ForestError",
    "ForkedCache",
    "Glossary",
    "InputError",
    "LimitError",
    "Matcher",
    "ModelError",
    "Not",
    "Pattern",
    "Regex",
    "Result",
    "Scorer",
    "Verifier",
    "WordList",
    "apply_token_bitmask",
    "custom_generate",
    "inflections",
]

# torch and transformers take seconds to import, which --help and a mistyped flag should not have to wait for.
_HOMES = {
    "AtLeast": "constraints.formula",
    "AtMost": "constraints.formula",
    "BanList": "constraints.banlist",
    "BitmaskMatcher": "integrations.adapters.bitmask",
    "ConstraintProcessor": "integrations.adapters.processor",
    "Constraints": "constraints.compiled",
    "Decoder": "api.decoder",
    "Forest": "forest.graph",
    "ForkedCache": "api.cache",
    "Glossary": "api.glossary",
    "Matcher": "constraints.matcher",
    "Not": "constraints.formula",
    "Pattern": "constraints.formula",
    "Regex": "constraints.formula",
    "Result": "api.result",
    "Scorer": "plugins.scorer",
    "Verifier": "plugins.verifier",
    "WordList": "constraints.lazy.wordlist",
    "apply_token_bitmask": "integrations.adapters.bitmask",
    "custom_generate": "integrations.adapters.generate",
    "inflections": "constraints.inflect",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
