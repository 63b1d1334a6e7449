"""30 model-written requests with tools: which tool a model picks under the decoder, and left to itself."""

import argparse
import json
import re
from typing import Any

import jsonschema

from bench.common.measure import table
from neurologic_fast import Decoder, Result


def _tool(name: str, description: str, **properties: Any) -> dict[str, Any]:
    properties = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    _tool("get_weather", "The current weather in a city", city="string", unit={"enum": ["celsius", "fahrenheit"]}),
    _tool("get_forecast", "The weather of the coming days", city="string", days="integer"),
    _tool("convert_currency", "Convert money, by ISO codes", amount="number", source="string", target="string"),
    _tool("send_email", "Send an email", to="string", subject="string", body="string"),
    _tool("set_timer", "Start a countdown", minutes="integer"),
    _tool("add_to_list", "Add to the shopping list", items={"type": "array", "items": {"type": "string"}}),
]
REQUESTS = {
    "get_weather": [
        "Is it raining in Lisbon right now? Use Celsius.",
        "How hot is it in Phoenix at the moment, in Fahrenheit?",
        "Wie ist das Wetter gerade in München?",
        "I'm about to step outside in Oslo. Do I need a coat?",
    ],
    "get_forecast": [
        "What will the weather be in Kyoto over the next 5 days?",
        "I'm in Nairobi for a week from today. What weather should I pack for?",
        "Give me a three-day outlook for São Paulo.",
        "Will it snow in Denver in the next two days?",
    ],
    "convert_currency": [
        "How much is 250 US dollars in euros?",
        "Convert 19.99 GBP to Japanese yen.",
        "My hotel costs 1,200 Swiss francs. What's that in Canadian dollars?",
        "Combien font 75 euros en dollars australiens ?",
    ],
    "send_email": [
        "Email desk@example.com that I will be ten minutes late.",
        'Write to sales@example.org with the subject "Quote" and ask for the price of 40 chairs.',
        "Send a short thank-you note to host@example.com for last night's dinner.",
        "Tell support@example.net by mail that order 5521 arrived broken.",
    ],
    "set_timer": [
        "Set a timer for 12 minutes.",
        "The bread needs an hour and a half. Start a countdown.",
        "Remind me in a quarter of an hour to drain the pasta.",
        "Time a 25-minute work session for me.",
    ],
    "add_to_list": [
        "Put eggs, oat milk and basil on my shopping list.",
        "We're out of dish soap. Note it for the next shop.",
        "Add crème fraîche and two lemons to the list.",
        "I need to buy AA batteries and tape, don't let me forget.",
    ],
    "": [
        "Hello! How are you?",
        "In one sentence, what is a haiku?",
        "What is 7 times 8?",
        "Name the capital of Peru.",
        "Thanks, that's all for today.",
        "Give me one synonym for quick.",
    ],
}


def _calls(out: Result) -> list[Any]:
    """Left to itself, a model writes them into its text. One that is no JSON is None."""
    functions = [call["function"] for call in out.tool_calls]
    texts = [f'{{"name": "{one["name"]}", "arguments": {one["arguments"]}}}' for one in functions]
    texts += re.findall(r"<tool_call>(.*?)(?:</tool_call>|$)", out.text, re.DOTALL)
    return list(map(_parsed, texts))


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _valid(call: Any) -> bool:
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    known = isinstance(call, dict) and call.get("name") in schemas
    return known and jsonschema.Draft202012Validator(schemas[call["name"]]).is_valid(call.get("arguments"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B", help="one whose template asks for <tool_call>")
    parser.add_argument("--thinking-tokens", type=int, nargs="+", default=[0, 256], help="0 turns thinking off")


def run(arguments: argparse.Namespace) -> None:
    rows = []
    decoder = Decoder.from_pretrained(arguments.model)
    cases = [(tool, text) for tool, texts in REQUESTS.items() for text in texts]
    requests = [{"prompt": [{"role": "user", "content": text}]} for _, text in cases]
    writers: dict[str, dict[str, Any]] = {
        "tools=": {"tools": TOOLS},
        "itself": {"chat_template_kwargs": {"tools": TOOLS}},
    }
    for thinking in arguments.thinking_tokens:
        for writer, options in writers.items():
            options = options | {"max_thinking_tokens": thinking, "max_new_tokens": thinking + 120}
            outs = [decoder.generate(**requests[0], **options)]  # the others then find the list of tools in the cache
            outs += decoder.generate_batch(requests[1:], **options)
            calls = list(map(_calls, outs))
            right = 0
            for (tool, text), out, own in zip(cases, outs, calls, strict=True):
                right += {call.get("name") if isinstance(call, dict) else None for call in own} == ({tool} - {""})
                print(thinking, writer, text, own or repr(out.text), sep=" | ", flush=True)
            made = [call for own in calls for call in own]
            rows.append(
                {
                    "thinking tokens": thinking,
                    "writer": writer,
                    "right of 30": right,
                    "calls": len(made),
                    "valid": sum(map(_valid, made)),
                }
            )
        print(table(rows), flush=True)
