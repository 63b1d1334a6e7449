"""The rules of docs/search.md, written plainly: no cache, no batch, no pruning, and constraints judged on text.

It shares with the decoder only its random numbers, which are an input to the rules. It reads byte-level tokenizers.
"""

import codecs
import math
from dataclasses import dataclass, field

import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from neurologic_fast.api.requests import sample_seed
from neurologic_fast.search.noise import gumbel, hash_combine
from support.judge import has

BYTE_OF = {char: byte for byte, char in bytes_to_unicode().items()}


def near_baseline(objective, baseline, written, options, end):
    """The objective NearBaseline: what each of ``options``, a token and its log-probability, adds after ``written``."""

    def run(token, text):
        """The most tokens before it, up to 8, that also stand before a use of it in ``text``."""
        ours, best = [None] * 8 + written, 0
        for at in (at for at, other in enumerate(text) if other == token):
            theirs = [None] * 8 + text[:at]
            best = max(best, next((n for n in range(8) if ours[-1 - n] != theirs[-1 - n]), 8))
        return best

    scores = []
    for token, score in options:
        if token == end:
            score += 16 * max(0, len(written) - objective.expected_length) / objective.overrun
            score -= objective.brevity_penalty * max(0, objective.baseline_length - 1 - len(written))
        score -= objective.repeat_penalty * max(0, run(token, written) - 2)
        scores.append(min(0, score - objective.stray_penalty * (1 - min(2, run(token, baseline)) / 2)))
    return scores


@dataclass
class Hypothesis:
    tokens: list
    logprob: float
    met: tuple
    progress: dict  # spelling -> tokens written of it
    beam: int = 0
    guided: bool = False
    ends: bool = False
    need: int = 0
    partial: float = 0.0
    rank: float = 0.0


@dataclass
class Oracle:
    model: object
    tokenizer: object
    prompt: str
    include: list = field(default_factory=list)
    exclude: list = field(default_factory=list)
    stop: list = field(default_factory=list)
    max_new_tokens: int = 8
    num_beams: int = 3
    length_penalty: float = 0.2
    no_repeat_ngram_size: int = 3
    lookahead: str | None = "greedy"
    lookahead_steps: int = 3
    lookahead_width: int = 2
    lookahead_weight: float = 0.175
    lookahead_temperature: float = 0.5
    lookahead_score: str = "mean"
    partial_weight: float = 0.0
    clause_reward: float = 0.0
    max_candidates: int = 0
    seed: int = 0

    def __post_init__(self):
        self.prompt_ids = self.tokenizer(self.prompt)["input_ids"]
        self.source = None
        self.before = self.prompt
        if self.model.config.is_encoder_decoder:
            self.source, self.before = self.prompt_ids, ""
            self.prompt_ids = [self.model.generation_config.decoder_start_token_id]
        self.end = self.tokenizer.eos_token_id
        self.free = not self.include and not self.exclude
        self.spellings = [
            (clause, tuple(self.tokenizer(text)["input_ids"]), text[0].isalnum() and not "\u3000" < text[0] < "\ua000")
            for clause, phrases in enumerate(self.include)
            for phrase in phrases
            for text in (" " + phrase, phrase)
            if not self.banned(" " + phrase)
        ]
        self.known = {}

    # The model

    @torch.no_grad()
    def logits(self, items):
        """After the prompt and ``items``, which are token ids or mixtures of tokens."""
        key = tuple(items) if all(isinstance(item, int) for item in items) else None
        if key is None or key not in self.known:
            body = self.model.get_decoder() if self.source else self.model
            table = body.get_input_embeddings()(torch.arange(len(self.tokenizer)))
            vectors = torch.stack([table[i] if isinstance(i, int) else i @ table for i in self.prompt_ids + items])
            if self.source:
                out = self.model(torch.tensor([self.source]), decoder_inputs_embeds=vectors[None], use_cache=False)
            else:
                out = self.model(inputs_embeds=vectors[None], use_cache=False)
            self.known[key] = out.logits[0, -1]
        return self.known[key]

    def logprobs(self, items):
        return self.logits(items).log_softmax(0).tolist()

    # Constraints

    def data(self, tokens):
        names = self.tokenizer.convert_ids_to_tokens([token for token in tokens if token != self.end])
        return bytes(BYTE_OF[char] for name in names for char in name)

    def text(self, tokens):
        return self.data(tokens).decode(errors="replace")

    def missing_bytes(self, tokens):
        """Of the last character; None if the text is not UTF-8."""
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            decoder.decode(self.data(tokens))
        except UnicodeDecodeError:
            return None
        tail = decoder.getstate()[0]
        return (2 + (tail[0] >= 0xE0) + (tail[0] >= 0xF0)) - len(tail) if tail else 0

    def banned(self, text):
        return any(has(phrase, text, self.before, ban=True) for phrase in self.exclude)

    def banned_for_good(self, tokens):
        return self.banned(self.data(tokens).decode(errors="ignore") + "x")

    def stops(self, tokens):
        """Whether the last token completes a stop string."""
        before, after = self.text(tokens[:-1]), self.text(tokens)
        return any(after.count(stop) > before.count(stop) for stop in self.stop)

    def repeats(self, tokens, token):
        n, history = self.no_repeat_ngram_size, self.prompt_ids + tokens
        gram = [*history[len(history) - n + 1 :], token] if n > 1 else [token]
        return n > 0 and any(history[at : at + n] == gram for at in range(len(history) - n + 1))

    # The steps

    def offered(self, beam):
        logprobs = self.logprobs(beam.tokens)
        wanted = self.num_beams * (2 if self.free and not self.lookahead else 1)
        top = []
        for token in sorted(range(len(logprobs)), key=lambda token: -logprobs[token]):
            tokens = [*beam.tokens, token]
            if len(top) == wanted:
                break
            if self.repeats(beam.tokens, token) or (token == self.end and not all(beam.met)):
                continue
            if self.free or (self.missing_bytes(tokens) is not None and not self.banned(self.text(tokens))):
                top.append(token)
        starts = {s[1][0] for s in self.startable(beam) if not self.repeats(beam.tokens, s[1][0])}
        continues = {spelling[1][at] for spelling, at in beam.progress.items()}
        return [(token, logprobs[token]) for token in dict.fromkeys([*top, *starts, *continues])]

    def startable(self, beam):
        opening = not beam.tokens and (not self.before or self.before[-1].isspace())
        return [s for s in self.spellings if not beam.met[s[0]] and (opening or not s[2])]

    def child(self, beam, index, token, logprob):
        tokens = [*beam.tokens, token]
        text, missing = self.text(tokens), 0 if self.free else self.missing_bytes(tokens)
        if missing is None or self.banned_for_good(tokens):
            return None
        met = tuple(any(has(phrase, text, self.before) for phrase in clause) for clause in self.include)
        moved = {s: 1 for s in self.startable(beam) if s[1][0] == token}
        moved |= {s: at + 1 for s, at in beam.progress.items() if s[1][at] == token}
        progress = {s: at for s, at in moved.items() if at < len(s[1]) and not met[s[0]]}
        following = [self.data([s[1][at]])[0] for s, at in progress.items()]
        excused = any(byte >= 0x80 or chr(byte).isalnum() for byte in following)  # the phrase's word goes on
        can_end = not missing and not self.banned(text)
        satisfied, last = can_end and all(met), len(tokens) == self.max_new_tokens
        if (self.banned(text) and not excused) or (self.stops(tokens) and not satisfied and not moved):
            return None
        if (token == self.end and not satisfied) or (last and not can_end):
            return None
        cost = [min(len(s[1]) for s in self.spellings if s[0] == c and not s[2]) for c in range(len(met))]
        saved = max([0, *(cost[s[0]] - (len(s[1]) - at) for s, at in progress.items())])
        need = sum(c for c, done in zip(cost, met, strict=True) if not done) - saved + (0 if saved else missing)
        partial = max([0, *(at / len(s[1]) for s, at in progress.items())])
        ends = token == self.end or last or (self.stops(tokens) and satisfied)
        return Hypothesis(tokens, beam.logprob + logprob, met, progress, index, bool(moved), ends, need, partial)

    def shortlist(self, beams):
        found = [self.child(beam, i, *offer) for i, beam in enumerate(beams) for offer in self.offered(beam)]
        found = [one for one in found if one]
        if found and not self.free:
            remaining = self.max_new_tokens - len(found[0].tokens)
            shortfalls = [max(0, one.need - remaining) if remaining else -sum(one.met) for one in found]
            found = [one for one, short in zip(found, shortfalls, strict=True) if short == min(shortfalls)]
            found = [one for one in found if sum(one.met) >= max(sum(other.met) for other in found) - 2]
        if self.max_candidates:
            best = sorted(found, key=lambda one: -one.logprob)[: self.max_candidates]
            found = [one for one in found if one in best or one.guided]
        return found

    def rollouts(self, one):
        """Every place visited, as (depth, items, tokens chosen there), and the best rollout's log-probability."""
        width = self.lookahead_width if self.lookahead in ("beam", "sample") else 1
        key = hash_combine(torch.tensor(sample_seed(self.seed, 0)), len(one.tokens), one.beam, one.tokens[-1])
        rollouts, visited = [(0.0, one.tokens, one.tokens, True)], []
        for depth in range(min(self.lookahead_steps, self.max_new_tokens - len(one.tokens))):
            following = []
            for index, (total, items, tokens, live) in enumerate(rollouts):
                if not live:
                    following.append((total, items, tokens, False))
                    continue
                logits = self.logits(items)
                chosen = logits.topk(width).indices.tolist()
                if self.lookahead == "sample":
                    keys = [hash_combine(key, depth, draw) for draw in (range(width) if depth == 0 else [index])]
                    chosen = [
                        int((logits / self.lookahead_temperature + gumbel(k, len(logits))).argmax()) for k in keys
                    ]
                visited.append((depth, items, chosen))
                for token in chosen:
                    item = (logits / self.lookahead_temperature).softmax(0) if self.lookahead == "soft" else token
                    going = token != self.end and not self.stops([*tokens, token])
                    logprob = float(logits.log_softmax(0)[token])
                    following.append((total + logprob, [*items, item], [*tokens, token], going))
            rollouts = sorted(following, key=lambda r: -r[0])[:width] if self.lookahead == "beam" else following
        return visited, max(rollout[0] for rollout in rollouts)

    def estimate(self, one):
        if not self.lookahead or one.ends or (all(one.met) and not self.free):
            return 0.0
        visited, likelihood = self.rollouts(one)
        if self.free:
            return likelihood / len(one.tokens)
        best = -100.0
        for depth, items, chosen in visited:
            phrases = [s[1] for s in self.spellings if not one.met[s[0]] and not s[2]]
            phrases += [s[1][at:] for s, at in one.progress.items() if depth == 0]
            for phrase in phrases:
                if len(one.tokens) + depth + len(phrase) > self.max_new_tokens:
                    continue
                if self.lookahead_score == "reward" and phrase[0] not in chosen:
                    continue
                total = sum(self.logprobs([*items, *phrase[:at]])[token] for at, token in enumerate(phrase))
                best = max(best, total / len(phrase) if self.lookahead_score == "mean" else total)
        return best

    def rank(self, one):
        estimate = self.estimate(one)
        if self.lookahead and self.lookahead_score == "reward" and not self.free:
            estimate = 0.0 if one.ends or all(one.met) else -math.log1p(-min(math.exp(estimate), 1 - 1e-6))
        reward = self.clause_reward * (sum(one.met) - len(one.met) + bool(one.progress))
        base = (one.logprob + reward) / len(one.tokens) + self.partial_weight * one.partial
        return base + self.lookahead_weight * estimate

    def select(self, candidates):
        seen, rounds = {}, []
        for one in candidates:
            short = {s[0] for s in self.spellings if len(s[1]) == 1 and not s[2]}
            group = one.met, self.clause_reward > 0 and any(s[0] not in short for s in one.progress)
            rounds.append(seen.get(group, 0))
            seen[group] = rounds[-1] + 1
        return [one for _, one in sorted(zip(rounds, candidates, strict=True), key=lambda p: p[0])][: self.num_beams]

    def score(self, one):
        return one.logprob / len(one.tokens) ** self.length_penalty

    def search(self):
        """The best hypothesis, or None at a dead end."""
        beams, finished = [Hypothesis([], 0.0, (False,) * len(self.include), {})], []
        while beams:
            candidates = self.shortlist(beams)
            for one in candidates:
                one.rank = self.rank(one)
            candidates.sort(key=lambda one: -one.rank)
            contenders = [one for one in candidates if all(one.met) or len(one.tokens) == self.max_new_tokens]
            finished += [one for one in contenders[: self.num_beams] if one.ends]
            finished = sorted(finished, key=lambda one: (-sum(one.met), -self.score(one)))[: self.num_beams]
            beams = self.select([one for one in candidates if not one.ends])
            full = len(finished) == self.num_beams
            if full and beams and (self.num_beams == 1 or max(map(self.score, beams)) <= self.score(finished[-1])):
                break
        return finished[0] if finished else None
