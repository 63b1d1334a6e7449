"""A ready scorer: a classifier that says whether evidence bears out an answer, or the start of one."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..common import limits
from ..constraints.lazy.prose import SENTENCE_MARKS
from ..errors import InputError, LimitError, ModelError
from ..runtime.loading import load_classifier
from .scorer import Scorer

_SUPPORT = ("entailment", "entails", "entailed", "supports", "supported", "support", "consistent", "true", "yes")
_BATCH = 16
_LONGEST = 512  # for a model that states no limit


def claim(question: str, answer: str, complete: bool) -> str:
    """What the classifier reads beside the evidence. The full stop tells a whole answer from the start of one."""
    text = f"{question.strip()} {answer.strip()}".strip()
    return text + "." if complete and not answer.strip().endswith(SENTENCE_MARKS) else text


def passages(evidence: Any) -> list[str]:
    some = [evidence] if isinstance(evidence, str) else evidence
    if not isinstance(some, list | tuple) or not all(isinstance(passage, str) for passage in some):
        raise InputError(f"evidence must be a passage or a list of passages, not {evidence!r:.60}")
    kept = [passage.strip() for passage in some if passage.strip()]
    if not kept:
        raise InputError("the verifier needs evidence, and there is none")
    limits.check("the number of evidence passages", len(kept), limits.PASSAGES)
    return kept


class Classifier:
    """Log-probabilities that claims are supported by their evidence."""

    def __init__(self, model: Any, tokenizer: Any, label: str | int | None = None) -> None:
        if not type(model).__name__.endswith("ForSequenceClassification"):
            raise ModelError(f"a verifier needs a sequence-classification model, not {type(model).__name__}")
        if not getattr(tokenizer, "is_fast", False):
            raise ModelError(f"a verifier needs a fast tokenizer, not {type(tokenizer).__name__}")
        self.model, self.tokenizer = model, tokenizer
        self._label = _label(model.config, label)
        positions = getattr(model.config, "max_position_embeddings", None) or _LONGEST
        # RoBERTa's table has two rows more than it has positions, which matters if the tokenizer states no limit.
        self._window = tokenizer.model_max_length if tokenizer.model_max_length <= positions else positions - 2
        # A causal classifier finds a row's last token by the pad id. Without one, rows go in singly.
        padded = tokenizer.pad_token_id is not None and getattr(model.config, "pad_token_id", None) is not None
        self._batch = _BATCH if padded else 1

    def score(self, question: str, evidence: str, texts: list[str], complete: list[bool]) -> Tensor:
        claims = [claim(question, text, whole) for text, whole in zip(texts, complete, strict=True)]
        was_training = self.model.training
        try:
            with torch.inference_mode():
                self.model.eval()
                return self.logprobs(claims, [evidence] * len(claims)).cpu()
        finally:
            self.model.train(was_training)

    def room(self, claims: list[str]) -> int:
        """Tokens of evidence that fit beside the longest claim."""
        longest = max(map(len, self.tokenizer(claims, add_special_tokens=False, verbose=False)["input_ids"]))
        room = self._window - self.tokenizer.num_special_tokens_to_add(pair=True) - longest
        if room < self._window // 8:
            raise LimitError(
                f"the question and answer take {longest:,} tokens, which leaves no room for evidence "
                f"in the verifier's {self._window:,}"
            )
        return room

    def logprobs(self, claims: list[str], evidence: list[str]) -> Tensor:
        """[claims]. Evidence that does not fit is read in overlapping windows, and the best window counts."""
        if not claims:
            return torch.zeros(0)
        self.room(claims)
        # An entailment model reads the premise first. One with a single output is a reranker: its query is first.
        reranker = self.model.config.num_labels == 1
        encoded = self.tokenizer(
            *((claims, evidence) if reranker else (evidence, claims)),
            truncation="only_second" if reranker else "only_first", max_length=self._window,
            stride=self._window // 16, return_overflowing_tokens=True,
        )  # fmt: skip
        owner = torch.tensor(encoded.pop("overflow_to_sample_mapping"), device=self.model.device)
        parts = []
        for at in range(0, len(owner), self._batch):
            some = {name: rows[at : at + self._batch] for name, rows in encoded.items()}
            if self._batch > 1:
                some = self.tokenizer.pad(some, verbose=False)
            logits = self.model(
                **{n: torch.tensor(rows, device=owner.device) for n, rows in some.items()}
            ).logits.float()
            alone = reranker or self.model.config.problem_type == "multi_label_classification"
            parts.append((torch.nn.functional.logsigmoid(logits) if alone else logits.log_softmax(1))[:, self._label])
        values = torch.cat(parts)
        return values.new_full((len(claims),), -math.inf).scatter_reduce(0, owner, values, "amax")


class Verifier:
    """Wraps a sequence-classification model. ``label`` is the name or index of the class that means "supported"."""

    def __init__(self, model: Any, tokenizer: Any, label: str | int | None = None) -> None:
        self._classifier = Classifier(model, tokenizer, label)
        self.model, self.tokenizer = model, tokenizer

    @classmethod
    def from_pretrained(
        cls, name: Any, *, label: str | int | None = None, device: Any = None, dtype: Any = None, **loading: Any
    ) -> "Verifier":
        """Load by hub name or folder, as ``Decoder.from_pretrained`` does."""
        return cls(*load_classifier(name, device, dtype, **loading), label)

    def scorer(self, question: str, evidence: str | Sequence[str]) -> Scorer:
        """For ``Decoder.generate(scorer=...)``. ``evidence`` is up to five passages."""
        if not isinstance(question, str):
            raise InputError(f"the question must be a string, not {question!r:.60}")
        text = " ".join(passages(evidence))
        self._classifier.room([question])
        return functools.partial(self._classifier.score, question, text)


def _label(config: Any, given: Any) -> int:
    names = {str(name).casefold(): int(index) for index, name in config.id2label.items()}
    if given is None:
        if config.num_labels == 1:
            return 0
        unnamed = ("label_1",) if config.num_labels == 2 else ()
        given = next((name for name in (*_SUPPORT, *unnamed) if name in names), None)
    key = str(given).casefold()
    if key in names or (key.isdecimal() and int(key) in names.values()):
        return names[key] if key in names else int(key)
    cause = "it is not clear which label means support" if given is None else f"it has no label {given!r}"
    raise ModelError(f"the verifier's labels are {list(config.id2label.values())}, and {cause}. Name the label")
