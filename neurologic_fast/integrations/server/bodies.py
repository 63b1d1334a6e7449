"""The bodies of requests. OpenAI's and vLLM's fields are checked here, and ours by the parser of request files."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from ...api.files.options import OPTIONS
from ...api.requests import REQUEST_FIELDS

# These would change the result, and are refused unless they have one of the values that change nothing.
LACKING: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "modalities": (["text"],),
    "audio": (),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    "moderation": (),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
}
_WITHOUT_EFFECT = (
    "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "parallel_tool_calls",
    "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
)  # fmt: skip
MAX_CHOICES, _MAX_LIKELIEST = 128, 20


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class TextPart(_Strict):
    model_config = ConfigDict(extra="ignore")  # such as another server's cache_control

    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type", "text") != "text":
            raise ValueError(f"only parts of text are supported, not {data['type']!r:.40}")
        return data


class Message(_Strict):
    model_config = ConfigDict(extra="allow")  # the chat template may read more, such as a name

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    @model_validator(mode="before")
    @classmethod
    def _without_calls(cls, data: Any) -> Any:
        for name in ("tool_calls", "tool_call_id", "function_call", "audio") if isinstance(data, dict) else ():
            if data.get(name):
                raise ValueError(f"{name} is not supported")
        return data


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False  # it has no effect


class NamedSchema(_Strict):
    name: str = ""
    description: str = ""
    strict: bool = True  # a schema always holds
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(_Strict):
    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None
    grammar: str | None = None


class Body(_Strict):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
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

    prompt: str | Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES)]
    logprobs: int | None = Field(None, ge=0, le=_MAX_LIKELIEST)
