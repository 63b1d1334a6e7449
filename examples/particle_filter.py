"""A different decoder from the same parts: a particle filter, which resamples where a beam search would select."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from neurologic_fast import Constraints, ForkedCache, Matcher
from neurologic_kernels import vocab_scan

PARTICLES, TOKENS, REWARD = 24, 20, 5.0

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
prompt = tokenizer("The man")["input_ids"]
constraints = Constraints(tokenizer, include=["frisbee", ["catch", "caught"]], exclude=["dog"], stop=["."])

matcher = Matcher(constraints)
cache = ForkedCache(model, [prompt], slots=PARTICLES * TOKENS, max_tokens=TOKENS)
state, branches = matcher.start([prompt]), cache.roots()
history, need = torch.tensor([prompt]), torch.zeros(1)
torch.manual_seed(0)

for remaining in reversed(range(TOKENS)):
    branches, logits = cache.extend(branches, history[:, -1])

    # Offer each particle its 20 likeliest legal tokens, and the tokens of the phrases that it lacks.
    banned, guides = matcher.banned(state)[0], matcher.guides(state)[0]
    banned[:, tokenizer.eos_token_id] = True
    scan = vocab_scan(logits, 20, blocked=banned, pick=guides)
    tokens = torch.cat([scan.top_ids, guides], 1).clamp(min=0)  # [particles, offers]
    repeated = (guides[:, :, None] == scan.top_ids[:, None]).any(2)
    logprobs = torch.cat([scan.top_logprobs, scan.picked.masked_fill(repeated, -torch.inf)], 1)
    match = matcher.advance(state, tokens[None])

    # Draw the next particles from all offers, favouring those that bring the phrases nearer.
    gain = need[:, None] - match.need.view_as(tokens)
    usable = match.allowed[0] & (match.need[0] <= remaining) & (match.can_end[0] | (remaining > 0))
    weights = (logprobs + REWARD * gain).flatten().masked_fill(~usable, -torch.inf)
    drawn = torch.multinomial(weights.softmax(0), PARTICLES, replacement=True)
    parents = drawn // tokens.shape[1]

    # Forking copies slot numbers and automaton states, never keys or values.
    state, branches, need = match.state.select(drawn[None]), branches.select(parents), match.need[0, drawn]
    history = torch.cat([history[parents], tokens.flatten()[drawn, None]], 1)
    cache.keep(branches)
    stopped = match.stopped[0, drawn]
    if stopped.any():
        history = history[stopped]
        break

print(tokenizer.decode(history[0]))
