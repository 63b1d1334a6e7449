"""A model that wants a given text, behind the real decoder."""

import torch

from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_fast.engine.calls import Compute, Extend, Score, Search
from neurologic_fast.search.task import Hypothesis
from support.synthetic import tiny_model


def _written(task):
    return task.prompt[len(task.prompt) - task.written :]


class Scripted:
    """The decoder parses each request and checks its result. Only the model's passes are answered from here.

    Off its text the model goes on from the longest end of its own that the text has, and so copies as real ones do.
    Its other choices are noise.
    """

    def __init__(self, tokenizer):
        model = tiny_model("llama", len(tokenizer))
        model.config.max_position_embeddings = 4096
        self.tokenizer, self.session = tokenizer, session_of(Decoder(model, tokenizer))
        self.noise = torch.randn(64, len(tokenizer), generator=torch.Generator().manual_seed(0)) - 12

    def generate(self, wanted, prompt="the man\n", unhinted=None, **request):
        """``unhinted`` is the text that it wants without a hint, if that is another."""
        parsed = self.session.parse({"prompt": prompt}, {"eos_token_id": self.tokenizer.eos_token_id} | request)
        (task,), vocabulary, answer, self.steps, self.shown = parsed.tasks, parsed.program.vocabulary, None, 0, []
        scripts = [vocabulary.spell(text) for text in (wanted, unhinted or wanted)]
        strategy = parsed.strategies[0](task)
        try:
            while True:
                call = strategy.send(answer)
                if isinstance(call, Compute):
                    answer = call.work()
                elif isinstance(call, Score) and call.alternatives:
                    row = self._logits(vocabulary, scripts[1], [*_written(call.task), *call.tokens[:-1]]).log_softmax(0)
                    last = [0.0, *row[call.alternatives].tolist(), (int(row.argmax()), float(row.max()))]
                    answer = [*[[0.0]] * (len(call.tokens) - 1), last]
                elif isinstance(call, Score):
                    answer = [[0.0]] * len(call.tokens)
                elif isinstance(call, Search) and call.task.program.unconstrained:
                    start = next(
                        one for one in (task.prompt, task.unhinted) if call.task.prompt[: len(one)] == list(one)
                    )
                    answer = [self._greedy(vocabulary, scripts[1], call.task.prompt[len(start) :], call.task)]
                elif isinstance(call, Search):
                    answer = [Hypothesis([], [], 0.0, [False], "length")]
                else:
                    assert isinstance(call, Extend)
                    written, script = _written(call.task), scripts[not call.task.hint]
                    answer = torch.stack([self._logits(vocabulary, script, [*written, *text]) for text in call.texts])
                    self.steps, self.shown = self.steps + 1, [*written, *call.texts[0][: call.settled]]
        except StopIteration as end:
            out = parsed.conclude(parsed, [end.value])
        assert task.program.case or task.tools or out.token_ids[: len(self.shown)] == self.shown
        return out

    def _greedy(self, vocabulary, script, written, task):
        tokens, options = [], task.options
        while len(tokens) < options.max_new_tokens and set(tokens).isdisjoint(options.eos_token_id):
            tokens.append(int(self._logits(vocabulary, script, written + tokens).argmax()))
            if any(stop in vocabulary.decode(tokens) for stop in task.program.stops):
                break
        return Hypothesis(tokens, [0.0] * len(tokens), 0.0, [], "stop")

    def _logits(self, vocabulary, script, tokens):
        row = self.noise[hash((len(tokens), *tokens[-2:])) % len(self.noise)].clone()
        if tokens == script[: len(tokens)]:
            row[[*script, self.tokenizer.eos_token_id][len(tokens)]] = 0
            return row
        text, written = (b"".join(vocabulary.pieces[token] for token in ids) for ids in (script, tokens))
        tail = next((written[-size:] for size in range(24, 0, -1) if written[-size:] in text), b"")
        rest = text[len(written) if text.startswith(written) else text.index(tail) + len(tail) :]
        row[(vocabulary.spell_bytes(rest) or [self.tokenizer.eos_token_id])[0]] = 0
        return row
