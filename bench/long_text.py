"""A chat reply and a translation, for their time beside llama.cpp's and CTranslate2's."""

from collections.abc import Callable
from typing import Any

from neurologic_fast import Decoder, Glossary

from .data import Item
from .judge import covered
from .llama_cpp_peer import llama_cpp
from .peers import ctranslate2_process
from .systems import System, profiled

BANS = ["very", "great", "important", "perfect", "beautiful", "essential", "unique", "excited"]
_QUESTIONS = {
    "How do I keep my houseplants alive?": ["drainage", "sunlight"],
    "Write a product description for a canvas backpack.": ["laptop", "waxed", "commute"],
    "Explain why bees matter.": ["almonds", "pesticides"],
    "Describe a mountain village.": ["bakery", "cable car", "goats"],
    "Explain how to save money on groceries.": ["freezer", "lentils"],
    "Write a post announcing our new note-taking app.": ["offline", "students"],
}
SENTENCES = [
    "We will send the invoice tomorrow, together with a copy of the signed contract.",
    "The museum is closed on Mondays, but the garden stays open until the sun goes down.",
    "Please restart the computer after the update has been installed.",
    "The committee has not yet decided whether the old bridge should be repaired or replaced.",
    "Children under the age of twelve travel free of charge if an adult comes with them.",
    "Heavy rain is expected in the north of the country during the second half of the week.",
]
GLOSSARY = Glossary(
    {"invoice": "Faktura", "garden": "Park", "computer": "Rechner", "committee": "Gremium", "adult": "Begleitperson"}
    | {"rain": "Niederschlag"}
)
_PREFIX = "translate English to German: "
ITEMS = {
    "reply": [Item(question, [[phrase] for phrase in phrases], []) for question, phrases in _QUESTIONS.items()],
    "translation": [Item(sentence, [], []) for sentence in SENTENCES],
}


def _chat(item: Item) -> list[dict[str, str]]:
    return [{"role": "user", "content": item.name}]


def our_reply(decoder: Decoder, phrases: bool, **options: Any) -> System:
    """Under the bans, or else with the item's phrases."""

    def run(item: Item) -> dict[str, Any]:
        include = item.include if phrases else []
        figures = profiled(decoder, _chat(item), include, [] if phrases else BANS, **options)
        return figures | {"covered": covered(include, figures["text"])}

    return run


def llama_cpp_reply(model: Any, decoder: Decoder, precision: str, tokens: int) -> System:
    generate, tokenizer = llama_cpp(model, decoder.tokenizer, precision), decoder.tokenizer

    def run(item: Item) -> dict[str, Any]:
        prompt = tokenizer.apply_chat_template(_chat(item), add_generation_prompt=True, return_dict=False)
        return _record(*generate(prompt, tokens), tokenizer.decode, 1)

    return run


def our_translation(decoder: Decoder, **options: Any) -> System:
    return lambda item: profiled(decoder, _PREFIX + item.name, **options) | {"covered": []}


def ctranslate2_translation(name: str, decoder: Decoder, precision: str, beams: int) -> System:
    tokenizer, generate = decoder.tokenizer, ctranslate2_process(name, decoder.model.device, precision, "Translator")

    def run(item: Item) -> dict[str, Any]:
        source = tokenizer.convert_ids_to_tokens(tokenizer(_PREFIX + item.name)["input_ids"])
        figures, pieces = generate(source, beam_size=beams, return_end_token=True)
        return _record(figures, tokenizer.convert_tokens_to_ids(pieces), tokenizer.decode, beams)

    return run


def _record(figures: dict[str, Any], ids: list[int], decode: Callable[[list[int]], str], beams: int) -> dict[str, Any]:
    return figures | {"steps": len(ids), "rows": len(ids) * beams, "token_ids": ids, "text": decode(ids), "covered": []}
