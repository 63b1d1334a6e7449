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

    def generate(self, wanted, prompt="the man\n", unhinted=None, without_tools=None, **request):
        """``unhinted`` is the text that it wants without a hint, if that is another, and so is ``without_tools``."""
        parsed = self.session.parse({"prompt": prompt}, {"eos_token_id": self.tokenizer.eos_token_id} | request)
        (task,), vocabulary, answer, self.steps, self.shown = parsed.tasks, parsed.program.vocabulary, None, 0, []
        scripts = [vocabulary.encode(text) for text in (wanted, unhinted or wanted, without_tools or "")]
        bare = without_tools and task.tools.without_tools("")
        strategy = parsed.strategies[0](task)
        try:
            while True:
                call = strategy.send(answer)
                if isinstance(call, Compute):
                    answer = call.work()
                elif isinstance(call, Score) and (call.alternatives or task.tools):
                    texts = [[*_written(call.task), *call.tokens[:at]] for at in range(len(call.tokens))]
                    rows = [self._logits(vocabulary, scripts[1], text).log_softmax(0) for text in texts]
                    answer = [
                        [*row[[token, *call.alternatives]].tolist(), (int(row.argmax()), float(row.max()))]
                        for row, token in zip(rows, call.tokens, strict=True)
                    ]
                elif isinstance(call, Score):
                    answer = [[0.0]] * len(call.tokens)
                elif isinstance(call, Search) and bare and call.task.prompt[: len(bare)] == bare:
                    answer = [self._greedy(vocabulary, scripts[2], call.task.prompt[len(bare) :], call.task)]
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
                    script = scripts[2] if bare and call.task.prompt[: len(bare)] == bare else script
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
        text, written = (b"".join(map(vocabulary.shown_piece, ids)) for ids in (script, tokens))
        tail = next((written[-size:] for size in range(24, 0, -1) if written[-size:] in text), b"")
        rest = text[len(written) if text.startswith(written) else text.index(tail) + len(tail) :]
        named = vocabulary.special_in([rest.decode(errors="ignore")])
        tokens = vocabulary.encode(rest.decode(errors="ignore")) if named else vocabulary.spell_bytes(rest)
        row[(tokens or [self.tokenizer.eos_token_id])[0]] = 0
        return row
