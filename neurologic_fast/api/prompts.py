"""A prompt, as text or as chat messages, turned into a model's tokens."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..common import limits
from ..constraints.pieces import is_mistral, target_ids
from ..constraints.vocabulary import Vocabulary
from ..errors import InputError, LimitError
from ..runtime.families import Family, Whisper
from . import audio
from .call_forms import THOUGHT_KEYS, TemplateAbilities, abilities_of
from .history import for_template, has_calls

Start = tuple[list[int], Sequence[int] | None]  # the decoder's first tokens, and the encoder's
_CHARACTERS_A_TOKEN = 8  # twice as many as in English prose
_CUT_WORD = 64  # the most tokens that a word can gain by being cut in two


class Framing(NamedTuple):
    """The options that decide what stands around a prompt."""

    chat_template_kwargs: Any = None
    language: Any = None
    forced_bos_token_id: Any = None
    tools: Any = None


class TokenPrompt(str):
    """A prompt that came as token ids. It is their text to all but the tokenizer."""

    ids: list[int]

    @classmethod
    def of(cls, ids: Sequence[int], text: str) -> "TokenPrompt":
        prompt = cls(text)
        prompt.ids = list(ids)
        return prompt


class Prompts:
    def __init__(self, tokenizer: Any, generation_config: Any, model: Family) -> None:
        self.tokenizer, self._config, self._model = tokenizer, generation_config, model

    @property
    def chats(self) -> bool:
        return is_mistral(self.tokenizer) or bool(self.tokenizer.chat_template)

    @functools.cached_property
    def abilities(self) -> TemplateAbilities:
        """mistral-common renders no conversation that ends in a call, so those models get the plain form."""
        if is_mistral(self.tokenizer):
            return TemplateAbilities()

        def render(messages: list[Any], tools: Any) -> str:
            return self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)

        return abilities_of(render, self._ends, Vocabulary.of(self.tokenizer))

    @functools.cached_property
    def _ends(self) -> tuple[str, ...]:
        ids = self._config.eos_token_id
        names = self.tokenizer.convert_ids_to_tokens([ids] if isinstance(ids, int) else ids or [])
        return tuple(filter(None, (self.tokenizer.eos_token, *names)))

    def joined(self, text: str, opener: str | None) -> str:
        if not opener:
            return text
        return text + (opener if not text or text[-1].isspace() or opener[0].isspace() else " " + opener)

    def tokens(self, prompt: Any, opener: Any, framing: Framing, start: bool = False) -> Start:
        """With ``start``, the model's start id comes first even if the tokenizer leaves it out.

        Whisper's ``prompt`` is one window of a ``Recording``.
        """
        tokenizer, config = self.tokenizer, self._config
        if opener is not None and (not isinstance(opener, str) or not opener.strip()):
            raise InputError(f"an opener must be a string with a word in it, not {opener!r}")
        chat, opening = (
            not isinstance(prompt, str),
            target_ids(tokenizer, opener) if opener and self._model.encoder_decoder else [],
        )
        self._check(framing, chat)
        if isinstance(self._model, Whisper):
            return audio.task_tokens(self._model, config, prompt, framing.language) + opening, prompt
        if isinstance(prompt, TokenPrompt) and prompt.ids:
            if self._model.encoder_decoder:
                return self._decoder_start(framing) + opening, prompt.ids
            return prompt.ids + Vocabulary.of(tokenizer).encode(self.joined(prompt, opener)[len(prompt) :]), None
        text = self._chat(prompt, framing.chat_template_kwargs or {}, framing.tools) if chat else prompt
        if not isinstance(text, str):  # mistral-common's special tokens have no text that it would read again
            return [*text, *target_ids(tokenizer, opener or "")], None
        self.check_size(text + (opener or ""))
        if self._model.encoder_decoder:
            source = tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
            return self._decoder_start(framing) + opening, source
        ids = tokenizer(self.joined(text, opener), add_special_tokens=not chat, verbose=False)["input_ids"]
        first = tokenizer.bos_token_id if config.bos_token_id is None else config.bos_token_id
        if not ids and first is None:
            raise InputError("the prompt is empty, and the model has no start token to stand in for it")
        return [first, *ids] if not ids or (start and first not in (None, ids[0])) else ids, None

    def check_size(self, text: str) -> None:
        """Refuses a text far beyond the context from its start alone, since tokenizing takes a second a megabyte."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt holds a broken character at position {error.start}") from None
        model = self._model
        limit = model.context_length or (limits.SOURCE_TOKENS if model.encoder_decoder else len(text))
        size = _CHARACTERS_A_TOKEN * (limit + _CUT_WORD)
        while size < len(text):
            if len(self.tokenizer(text[:size], verbose=False)["input_ids"]) > limit + _CUT_WORD:
                raise LimitError(
                    f"the prompt's {len(text):,} characters do not fit the model's context of {limit:,} tokens"
                )
            size *= 2

    def _check(self, framing: Framing, chat: bool) -> None:
        if framing.chat_template_kwargs is not None and not (
            chat and isinstance(framing.chat_template_kwargs, Mapping)
        ):
            raise InputError("chat_template_kwargs must be a dict, and goes with a prompt of messages")
        if framing.language is not None and not (self._model.encoder_decoder and isinstance(framing.language, str)):
            raise InputError("language must be a string, and goes with Whisper, mBART, M2M100 or NLLB")
        forced = framing.forced_bos_token_id
        if forced is not None and (
            not self._model.encoder_decoder or self._model.is_speech_model or type(forced) is not int or forced < 0
        ):
            raise InputError("forced_bos_token_id must be a token id, and goes with an encoder-decoder model of text")

    def _decoder_start(self, framing: Framing) -> list[int]:
        """With the id of the target language, which mBART-25 takes in place of its start id, and others after it."""
        tokenizer, config, forced = self.tokenizer, self._config, framing.forced_bos_token_id
        first = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
        language = framing.language
        if forced is None and config.forced_bos_token_id is None:
            language = language or getattr(tokenizer, "tgt_lang", None)
        if language:
            ids = tokenizer.convert_tokens_to_ids([language, f"__{language}__"])
            forced = next((i for i in ids if i != tokenizer.unk_token_id and i in tokenizer.all_special_ids), None)
            if forced is None:
                raise InputError(f"the tokenizer has no id for the language {language!r}")
            if self._model.config.model_type == "mbart" and first != tokenizer.eos_token_id:
                return [forced]
        forced = config.forced_bos_token_id if forced is None else forced
        if forced is None and hasattr(tokenizer, "src_lang") and first in (None, tokenizer.eos_token_id):
            raise InputError("this model has to be told which language to write: pass language=, such as 'deu_Latn'")
        return [first] if forced is None else [first, forced]

    def _chat(self, messages: Any, extra: Mapping[str, Any], tools: Any) -> str | list[int]:
        if not (
            isinstance(messages, list | tuple)
            and messages
            and all(isinstance(message, Mapping) and {"role", "content"} <= set(message) for message in messages)
        ):
            raise InputError(f"prompt must be a string, or messages with a role and content each, not {messages!r:.80}")
        if not self.chats:
            raise InputError("the prompt is a list of messages, but the tokenizer has no chat template")
        messages, marks = list(map(_without_empty_fields, messages)), Vocabulary.of(self.tokenizer).thought_marks
        if tools or has_calls(messages):
            messages = for_template(messages, tools or (), self.abilities)
            extra = {**extra, "tools": tools} if tools and self.abilities.lists_tools else extra
        settings = {"add_generation_prompt": not extra.get("continue_final_message"), **extra}
        text = self._rendered(messages, settings)
        if not isinstance(text, str) or not settings["add_generation_prompt"]:
            return text
        if messages[-1]["role"] == "tool" and text.rstrip().endswith(self._ends):
            # Gemma 4's template ends the turn of a message with both words and calls, and begins no other.
            question = [{"role": "user", "content": "?"}]
            before = self._rendered(question, settings | {"add_generation_prompt": False})
            text += self._rendered(question, settings)[len(before) :]
        if marks and marks.message_start and text.endswith(marks.message_start):  # its template has no such switch
            text += marks.answer_header if extra.get("enable_thinking") is False and not tools else ""
        return text

    def _rendered(self, messages: list[Any], settings: Mapping[str, Any]) -> Any:
        try:
            settings = {**settings, "return_dict": False}
            return self.tokenizer.apply_chat_template(messages, tokenize=is_mistral(self.tokenizer), **settings)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template refused the messages: {error}") from error


def _without_empty_fields(message: Mapping[str, Any]) -> dict[str, Any]:
    """Clients send them, and some templates ask only whether a message has one."""
    return {name: value for name, value in message.items() if value or name not in ("tool_calls", *THOUGHT_KEYS)}


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple)


def without_parts(prompt: Any) -> Any:
    """Messages whose content is a list of parts, as chat APIs send them, or null, with a string in its place."""
    if not is_chat(prompt) or not any(map(_has_parts, prompt)):
        return prompt
    return [{**one, "content": _joined_parts(one.get("content") or ())} if _has_parts(one) else one for one in prompt]


def _has_parts(message: Any) -> bool:
    if not isinstance(message, Mapping):
        return False
    content = message.get("content")
    return isinstance(content, list | tuple | Mapping) or (content is None and message.get("role") == "assistant")


def _joined_parts(parts: Any) -> str:
    """A line break keeps the last word of a part from the first of the next."""
    joined = ""
    for part in [parts] if isinstance(parts, Mapping) else parts:
        text = part.get("text") if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            raise InputError(f"a message's content can have only parts of text, not {part!r:.60}")
        joined += "\n" * bool(joined[-1:].strip() and text[:1].strip()) + text
    return joined


def own_words(prompt: Any, prefixes: Sequence[str]) -> str:
    """The user's text in a prompt, without an instruction that opens it."""
    texts = [prompt]
    if isinstance(prompt, list | tuple):
        texts = [one.get("content") for one in prompt if isinstance(one, Mapping) and one.get("role") == "user"]
    return " . ".join(min(map(text.removeprefix, ["", *prefixes]), key=len) for text in texts if isinstance(text, str))
