"""A prompt, as text or as chat messages, turned into a model's tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from .errors import InputError

Start = tuple[list[int], list[int] | None]  # the decoder's first tokens, and the encoder's


class Prompts:
    def __init__(self, tokenizer: Any, generation_config: Any, encoder_decoder: bool) -> None:
        self._tokenizer, self._config, self._encoder_decoder = tokenizer, generation_config, encoder_decoder

    @property
    def chats(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def joined(self, text: str, opener: str | None) -> str:
        if not opener:
            return text
        return text + (opener if not text or text[-1].isspace() or opener[0].isspace() else " " + opener)

    def tokens(self, prompt: Any, opener: Any, start: bool = False) -> Start:
        """With ``start``, the model's start id comes first even if the tokenizer leaves it out."""
        tokenizer, config = self._tokenizer, self._config
        if opener is not None and (not isinstance(opener, str) or not opener.strip()):
            raise InputError(f"an opener must be a string with a word in it, not {opener!r}")
        chat = not isinstance(prompt, str)
        text = self._chat(prompt) if chat else prompt
        try:
            (text + (opener or "")).encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt holds a broken character at position {error.start}") from None
        if self._encoder_decoder:
            first = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
            forced = [] if config.forced_bos_token_id is None else [config.forced_bos_token_id]
            opening = tokenizer(text_target=opener, add_special_tokens=False)["input_ids"] if opener else []
            return [first, *forced, *opening], tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
        ids = tokenizer(self.joined(text, opener), add_special_tokens=not chat, verbose=False)["input_ids"]
        first = tokenizer.bos_token_id if config.bos_token_id is None else config.bos_token_id
        if not ids and first is None:
            raise InputError("the prompt is empty, and the model has no start token to stand in for it")
        return [first, *ids] if not ids or (start and first not in (None, ids[0])) else ids, None

    def _chat(self, messages: Any) -> str:
        if not (
            isinstance(messages, list | tuple)
            and messages
            and all(isinstance(message, Mapping) and {"role", "content"} <= set(message) for message in messages)
        ):
            raise InputError(f"prompt must be a string, or messages with a role and content each, not {messages!r:.80}")
        if not self.chats:
            raise InputError("the prompt is a list of messages, but the tokenizer has no chat template")
        try:
            return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True))
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template refused the messages: {error}") from error


def own_words(prompt: Any, prefixes: Sequence[str]) -> str:
    """The user's text in a prompt, without an instruction that opens it."""
    texts = [prompt]
    if isinstance(prompt, list | tuple):
        texts = [one.get("content") for one in prompt if isinstance(one, Mapping) and one.get("role") == "user"]
    return " . ".join(min(map(text.removeprefix, ["", *prefixes]), key=len) for text in texts if isinstance(text, str))
