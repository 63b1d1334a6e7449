"""An n-gram model, read by kenlm."""

import functools
import os
from typing import Any

from ..errors import ModelError

START, END = "", "  </s>"  # no word of a forest is empty, or has two spaces
Words = tuple[str, ...]


class NGrams:
    """``score(context, word)`` is log10 P(word | context), where the context has ``order - 1`` words, filled up at
    the start of a sentence with START.
    """

    def __init__(self, lm: Any) -> None:
        try:
            import kenlm
        except ImportError as error:
            raise ModelError('n-gram models need kenlm: pip install ".[ngram]" in a clone of the project') from error
        if isinstance(lm, str | os.PathLike):
            lm = _load(kenlm, os.fspath(lm))
        elif not isinstance(lm, kenlm.Model):
            raise ModelError(f"expected a kenlm.Model or the path of an n-gram model, not {lm!r:.60}")
        self.order: int = lm.order

        @functools.cache
        def state(context: Words) -> Any:
            after = kenlm.State()
            if not context:
                lm.NullContextWrite(after)
            elif context[-1] == START:
                lm.BeginSentenceWrite(after)
            else:
                lm.BaseScore(state(context[:-1]), context[-1].lstrip(" "), after)
            return after

        scratch = kenlm.State()

        @functools.cache
        def score(context: Words, word: str) -> float:
            return float(lm.BaseScore(state(context), word.lstrip(" "), scratch))

        self.score = score


def _load(kenlm: Any, path: str) -> Any:
    if not os.path.exists(path) or os.path.isdir(path):
        raise ModelError(f"cannot read the n-gram model {path}: there is no such file")
    config = kenlm.Config()
    config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
    try:
        return kenlm.Model(path, config)
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot read the n-gram model {path}: {' '.join(str(error).split())}") from error
