"""Do before the first request what it would otherwise wait for: build tables, compile kernels and capture graphs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import InputError
from .session import Session

_PLAIN = {"include": "red wine", "exclude": "cat", "stop": ".", "max_new_tokens": 3, "seed": 0}


def warm_up(session: Session) -> None:
    """Its requests go through the engine like any others, so it may run beside them."""
    prompt = np.zeros(1600, np.float32) if session.model.is_speech_model else "The"
    for options in _requests():
        with contextlib.suppress(InputError):  # what this model or its memory cannot take, no caller can ask for
            session.run([session.parse({"prompt": prompt}, _PLAIN | options)])


def _requests() -> Iterator[dict[str, Any]]:
    yield {"preset": "fast", "num_beams": 2}
