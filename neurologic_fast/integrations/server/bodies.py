"""The bodies of requests. OpenAI's and vLLM's fields are checked here, and ours by the parser of request files."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from ...api.files.options import OPTIONS
from ...api.requests import REQUEST_FIELDS

# These would change the result, and are refused unless they have one of the values that change nothing.
LACKING: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    "moderation": (),
    "suffix": ("",),
}
_WITHOUT_EFFECT = ("metadata", "store", "service_tier", "prompt_cache_retention", "prompt_cache_options")
MAX_CHOICES, _MAX_LIKELIEST = 128, 20
_TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class TextPart(Strict):
    model_config = ConfigDict(extra="ignore")  # such as another server's cache_control

    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type", "text") != "text":
            raise ValueError(f"only parts of text are supported, not {data['type']!r:.40}")
        return data


class Message(Strict):
    model_config = ConfigDict(extra="allow")  # the chat template may read more, such as a name

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart]

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name in ("function_call", "audio"):
            if data.get(name):
                raise ValueError(f"{name} is not supported")
        return data | {"content": ""} if data.get("role") == "assistant" and data.get("content") is None else data


class Prediction(Strict):
    type: Literal["content"] = "content"
    content: str | list[TextPart]


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: bool = False  # it has no effect


class NamedSchema(Strict):
    name: str = ""
    description: str = ""
    strict: bool = True  # a schema always holds
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Strict):
    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None
    grammar: str | None = None


class Body(Strict):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: str | list[str] | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat | None = None
    bad_words: list[str] = []
    min_tokens: int | None = Field(None, ge=0)
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(min_length=1)] | None = None
    guided_grammar: str | None = None
    prediction: str | Prediction | None = None
    echo: bool = False
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    user: str | None = None
    safety_identifier: str | None = None


# A scorer is code.
OURS = [
    name for name in dict.fromkeys((*REQUEST_FIELDS, *OPTIONS)) if name not in ("prompt", "scorer", *Body.model_fields)
]
_described = {
    **dict.fromkeys(OURS, "A constraint or an option, as in a request file"),
    **dict.fromkeys(LACKING, "Refused, unless it changes nothing"),
    **dict.fromkeys(_WITHOUT_EFFECT, "Has no effect"),
}
_fields: dict[str, Any] = {name: (Any, Field(None, description=text)) for name, text in _described.items()}
_Extended: Any = create_model("Extended", __base__=Body, **_fields)


class ChatBody(_Extended):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}], "include": ["kite"]}]}
    )

    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MAX_LIKELIEST)


class TextBody(_Extended):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The man", "include": ["kite"], "stop": "."}]})

    prompt: str | _TokenIds | Annotated[list[str | _TokenIds], Field(min_length=1, max_length=MAX_CHOICES)]
    logprobs: int | None = Field(None, ge=0, le=_MAX_LIKELIEST)
