"""Make a Hugging Face model include some phrases and avoid others: fast NeuroLogic A*esque decoding."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import ConstraintError, ForestError, InputError, LimitError, ModelError

if TYPE_CHECKING:
    from .adapters.bitmask import BitmaskMatcher, apply_token_bitmask
    from .adapters.generate import custom_generate
    from .adapters.processor import ConstraintProcessor
    from .cache import ForkedCache
    from .constraints.banlist import BanList
    from .constraints.compiled import Constraints
    from .constraints.formula import AtLeast, Not, Pattern
    from .constraints.inflect import inflections
    from .constraints.matcher import Matcher
    from .decoder import Decoder
    from .forest.graph import Forest
    from .glossary import Glossary
    from .plugins.scorer import Scorer
    from .result import Result
    from .verifier import Verifier

__version__ = "0.1.0"
__all__ = [
    "AtLeast",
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
    "Result",
    "Scorer",
    "Verifier",
    "apply_token_bitmask",
    "custom_generate",
    "inflections",
]

# torch and transformers take seconds to import, which --help and a mistyped flag should not have to wait for.
_HOMES = {
    "AtLeast": "constraints.formula",
    "BanList": "constraints.banlist",
    "BitmaskMatcher": "adapters.bitmask",
    "ConstraintProcessor": "adapters.processor",
    "Constraints": "constraints.compiled",
    "Decoder": "decoder",
    "Forest": "forest.graph",
    "ForkedCache": "cache",
    "Glossary": "glossary",
    "Matcher": "constraints.matcher",
    "Not": "constraints.formula",
    "Pattern": "constraints.formula",
    "Result": "result",
    "Scorer": "plugins.scorer",
    "Verifier": "verifier",
    "apply_token_bitmask": "adapters.bitmask",
    "custom_generate": "adapters.generate",
    "inflections": "constraints.inflect",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
