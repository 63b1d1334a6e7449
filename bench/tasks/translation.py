"""The time of a translation with T5, beside CTranslate2's, or with a glossary beside our own without."""

import argparse
from typing import Any

from bench.common.data import Item
from bench.common.systems import Bench, System, add_common_arguments, profiled
from bench.peers.ctranslate import ctranslate2_process
from neurologic_fast import Decoder, Glossary

from .reply import compare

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument("--phrases", action="store_true", help="with a glossary")
    parser.add_argument("--ctranslate2", action="store_true", help="run that too, in the same precision as ours")
    parser.set_defaults(model="google-t5/t5-small")


def run(arguments: argparse.Namespace) -> None:
    bench = Bench(arguments, [Item(sentence, [], []) for sentence in SENTENCES])
    decoder, beams, precision = bench.decoder, arguments.num_beams or 5, arguments.quantize or "float32"
    options = {"preset": arguments.preset, "num_beams": beams, **dict(arguments.option)}
    systems: dict[str, System] = {}
    if arguments.ctranslate2:
        systems[f"CTranslate2 {precision}, beam {beams}"] = _ctranslate2(arguments.model, decoder, precision, beams)
    elif arguments.phrases:
        systems["ours, unconstrained"] = _ours(decoder, **options)
    compare(bench, systems | {"ours": _ours(decoder, glossary=GLOSSARY if arguments.phrases else None, **options)})


def _ours(decoder: Decoder, **options: Any) -> System:
    return lambda item: profiled(decoder, _PREFIX + item.name, **options)


def _ctranslate2(name: str, decoder: Decoder, precision: str, beams: int) -> System:
    tokenizer, generate = decoder.tokenizer, ctranslate2_process(name, decoder.model.device, precision, "Translator")

    def translate(item: Item) -> dict[str, Any]:
        source = tokenizer.convert_ids_to_tokens(tokenizer(_PREFIX + item.name)["input_ids"])
        figures, pieces = generate(source, beam_size=beams, return_end_token=True)
        return figures | {"rows": len(pieces) * beams, "token_ids": tokenizer.convert_tokens_to_ids(pieces)}

    return translate
