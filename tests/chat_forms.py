"""Small chat templates in the forms of each family, and what a model of that family would write."""

import json
from typing import NamedTuple

from support.synthetic import byte_level_tokenizer

_LIST = "{% for t in tools or () %}tool: {{ t.function | tojson }}\n{% endfor %}"
_TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}CALLS{{ eos_token }}\n{% endfor %}"
_START = "{% if add_generation_prompt %}assistant: {% endif %}"
_TAGGED = (
    "{% for c in m.tool_calls or () %}{{ '' if loop.first else '\\n' }}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
)
_PARAMETERS = (
    "{% for c in m.tool_calls or () %}{{ '' if loop.first else '\\n' }}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}"
)
_OPENS_THOUGHT = (
    "{% if add_generation_prompt %}{{ '<think>\\n' }}{{ '\\n</think>\\n\\n' if enable_thinking is false }}{% endif %}"
)
# Results stand inside the model's turn, and its words after them.
_QUOTED = (
    "{{ '<|think|>' if enable_thinking }}"
    "{% for m in messages if m.role != 'tool' %}{{ m.role }}: "
    "{{ '<|channel>thought\\n' + m.reasoning + '\\n<channel|>' if m.reasoning }}"
    "{% for c in m.tool_calls or () %}<|tool_call>call:{{ c.function.name + '{' }}"
    "{% for k, v in c.function.arguments | dictsort %}{{ k }}:{{ '<|\"|>' + v + '<|\"|>' if v is string else v }}"
    "{{ ',' if not loop.last }}{% endfor %}}<tool_call|>{% endfor %}"
    "{% for r in messages if m.tool_calls and r.role == 'tool' %}<|tool_response>{{ r.content }}{% endfor %}"
    "{{ m.content + eos_token + '\\n' if m.content }}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}assistant: "
    "{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}{% endif %}"
)
_PYTHON = (
    "{% if m.tool_calls is defined %}<|tool_call_start|>[{% for c in m.tool_calls %}{{ c.function.name }}("
    "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})"
    "{{ ', ' if not loop.last }}{% endfor %}]<|tool_call_end|>{% endif %}"
)
_CHANNELS = (
    "effort: {{ reasoning_effort or 'medium' }}{% for m in messages %}"
    "{{ raise_exception('both') if m.thinking and m.content }}"
    "{{ '<|start|>assistant<|channel|>analysis<|message|>' + m.thinking + '<|end|>' if m.thinking }}"
    "<|start|>{{ m.role }}{% if 'tool_calls' in m %} to=functions.{{ m.tool_calls[0].function.name }}"
    "<|channel|>commentary json<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)


def _as_json(calls):
    return [json.dumps({"name": name, "arguments": own}) for name, own in calls]


def _tagged(bodies):
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def _as_parameters(calls):
    def parameter(key, value):
        return f"<parameter={key}>\n{json.dumps(value) if isinstance(value, list | dict) else value}\n</parameter>\n"

    return _tagged(f"<function={name}>\n{''.join(map(parameter, own, own.values()))}</function>" for name, own in calls)


def _quoted(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_quoted(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_quoted, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _as_quoted(calls):
    return "".join(f"<|tool_call>call:{name}{_quoted(own)}<tool_call|>" for name, own in calls)


def _as_python(calls):
    def literal(value):
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

    texts = [f"{name}({', '.join(f'{key}={literal(value)}' for key, value in own.items())})" for name, own in calls]
    return f"<|tool_call_start|>[{', '.join(texts)}]<|tool_call_end|>"


def _in_channel(calls):
    name, own = calls[0]
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(own)}<|call|>"


class ChatForm(NamedTuple):
    template: str
    calls: object  # writes pairs of a name and arguments
    special: str = ""
    added: str = "<think> </think>"  # tokens that have a text
    thought: str = "<think>\n{}\n</think>"
    header: str = ""  # before words
    opened: bool = False  # the template begins the thought
    parallel: bool = True

    def tokenizer(self):
        tokenizer = byte_level_tokenizer()
        tokenizer.add_special_tokens({"additional_special_tokens": self.special.split()})
        tokenizer.add_tokens(self.added.split())
        tokenizer.chat_template = self.template
        return tokenizer


def _template(calls):
    return _LIST + _TURNS.replace("CALLS", calls) + _START


FORMS = {
    "plain": ChatForm(_template("").removeprefix(_LIST), lambda calls: "\n".join(_as_json(calls))),
    "tagged": ChatForm(_template(_TAGGED), lambda calls: _tagged(_as_json(calls))),
    "parameters": ChatForm(_template(_PARAMETERS), _as_parameters),
    "qwen3_5": ChatForm(
        _template(_PARAMETERS) + _OPENS_THOUGHT,
        _as_parameters,
        added="<think> </think> <tool_call> </tool_call>",
        thought="{}\n</think>\n",
        opened=True,
    ),
    "gemma4": ChatForm(
        _LIST + _QUOTED,
        _as_quoted,
        special='<|think|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>',
        added="",
        thought="<|channel>thought\n{}\n<channel|>",
    ),
    "lfm2": ChatForm(_template(""), _as_python, special="<|tool_call_start|> <|tool_call_end|>"),
    "lfm2.5": ChatForm(_template(_PYTHON), _as_python, added="<think> </think> <|tool_call_start|> <|tool_call_end|>"),
    "gpt_oss": ChatForm(
        _LIST + _CHANNELS,
        _in_channel,
        special="<|start|> <|channel|> <|message|> <|constrain|> <|end|> <|call|> <|return|>",
        added="",
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        header="<|channel|>final<|message|>",
        parallel=False,
    ),
}
