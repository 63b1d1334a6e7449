"""A serving engine's loop: our bitmask and that of an xgrammar JSON schema, one after the other on the same logits."""

import torch
import xgrammar
from transformers import AutoModelForCausalLM, AutoTokenizer

from neurologic_fast import BitmaskMatcher, Constraints, apply_token_bitmask

NAME, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 60
SCHEMA = {"type": "object", "properties": {"caption": {"type": "string"}}, "required": ["caption"]}

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
question = "In JSON, write a caption for a photo in which a dog has caught a frisbee in the park."
prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)["input_ids"]
vocab = model.config.vocab_size

compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocab))
grammar = xgrammar.GrammarMatcher(compiler.compile_json_schema(SCHEMA, any_whitespace=False))
constraints = Constraints(tokenizer, include=["frisbee", ["catch", "caught"]], exclude=["dog"])
phrases = BitmaskMatcher(constraints, prompt, max_new_tokens=TOKENS)

bitmask = xgrammar.allocate_token_bitmask(2, vocab)  # the engine owns it: here, a row for each matcher
written = []
while not phrases.is_terminated():
    with torch.no_grad():
        logits = model(torch.tensor([prompt + written])).logits[0, -1]  # an engine would keep a cache
    grammar.fill_next_token_bitmask(bitmask, 0)
    phrases.fill_next_token_bitmask(bitmask, 1)
    apply_token_bitmask(logits, bitmask[0] & bitmask[1])

    # Neither matcher knows of the other, so try a token on a fork: the object may not close before the phrases are in.
    for token in logits.argsort(descending=True).tolist():
        trial = phrases.fork()
        closes = '"' in tokenizer.decode(token) and tokenizer.decode(written).count('"') >= 3
        if trial.accept_token(token) and (trial.is_satisfied() or not closes) and grammar.accept_token(token):
            break
    phrases, written = trial, [*written, token]

print(tokenizer.decode(written, skip_special_tokens=True))
