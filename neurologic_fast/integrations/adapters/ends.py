"""The end ids of a loop that is not ours."""

from typing import Any

from ...constraints.compiled import Constraints
from ...errors import InputError
from ...search.options import checked


def end_ids(constraints: Any, eos_token_id: Any) -> tuple[int, ...]:
    if not isinstance(constraints, Constraints):
        raise InputError("constraints must be a Constraints object, or for a processor a list of them")
    ends = constraints.__wrapped__.tokenizer.eos_token_id if eos_token_id is None else eos_token_id
    return () if ends is None else checked("eos_token_id", ends)
