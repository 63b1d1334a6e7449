"""Seeded random requests, and models that write something like text."""

import torch

from neurologic_fast.api.decoder import session_of
from support.synthetic import WORDS, tiny_model

PHRASES = [*WORDS, "old stone", "stone wall", "red wine", "ha ha ho", "Cat", "catch", "bridges", "é"]


def wordy_model(kind, tokenizer, seed):
    """A random model that favours whole words, full stops and the end id, so that searches meet all of them."""
    model = tiny_model(kind, len(tokenizer), seed)
    bias = torch.zeros(len(tokenizer))
    for token in range(len(tokenizer)):
        text = tokenizer.decode([token])
        bias[token] = -3 if "\ufffd" in text else 3 if text == "." or token == tokenizer.eos_token_id else len(text) > 2
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits + 1.5 * bias.to(logits))
    return model


def random_request(rng):
    phrases = rng.sample(PHRASES, 8)
    include = [[phrases.pop() for _ in range(rng.randint(1, 2))] for _ in range(rng.randint(1, 3))]
    words = " ".join(phrase for clause in include for phrase in clause).lower()
    exclude = [phrase for phrase in phrases[: rng.randint(0, 2)] if phrase.lower() not in words]
    prompt = " ".join(rng.choices(WORDS[:12], k=rng.randint(1, 5))) + rng.choice(["", "", "\n"])
    return {"prompt": prompt, "include": include, "exclude": exclude, "stop": rng.choice([[], ["."]])}


def traces(decoder, request, options):
    """The result, and the trace of each step."""
    session, seen = session_of(decoder), []
    parsed = session.parse(request, {"preset": "fast"} | options)
    return session.run(
        [parsed._replace(tasks=[task._replace(observer=lambda _, trace: seen.append(trace)) for task in parsed.tasks])]
    )[0], seen
