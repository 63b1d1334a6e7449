// The pass over a row of logits: its log-sum-exp, and its tokens from the best down. The reference is in scan.py.
#pragma once
#include "matrix.h"
#include "threads.h"

// The sum of exp((x - peak) * factor).
inline float sum_of_exps(const float* x, i64 size, float peak, float factor = 1) {
  Floats total = {};
  for (i64 at = 0; at < size; at += LANES) total += exp((load_up_to(x + at, size - at, -INFINITY) - peak) * factor);
  return sum(total);
}

// NaN is passed over.
inline float peak_of(const float* x, i64 size) {
  Floats even = splat(-INFINITY), odd = even;
  i64 at = 0;
  for (; at + 2 * LANES <= size; at += 2 * LANES)
    even = larger(load(x + at), even), odd = larger(load(x + at + LANES), odd);
  for (; at < size; at += LANES) even = larger(load_up_to(x + at, size - at, -INFINITY), even);
  return largest(larger(even, odd));
}

// A heap holds the best token that is left of each tile, so only the tiles that give a token are read again.
class Ranked {
  static constexpr i64 TILE = 128;

  struct Entry {
    float value;
    i64 from;  // the first token with that value from here on
    bool operator<(const Entry& other) const {
      return value < other.value || (value == other.value && from > other.from);
    }
  };

  const float* x;
  i64 size;
  std::vector<Entry> heap;

 public:
  Ranked(const float* logits, i64 size) : x(logits), size(size) {
    heap.reserve(parts_of(size, TILE));
    for (i64 at = 0; at < size; at += TILE) heap.push_back({peak_of(x + at, std::min(TILE, size - at)), at});
    std::make_heap(heap.begin(), heap.end());
  }

  // Before any token is taken.
  float logsumexp() const {
    const float peak = heap.empty() ? -INFINITY : heap[0].value;
    if (std::isfinite(peak)) return peak + std::log(sum_of_exps(x, size, peak));
    return std::any_of(x, x + size, [](float value) { return std::isnan(value); }) ? NAN : peak;
  }

  // The lowest id among equals, or -1 once only NaN and -inf are left.
  i64 next() {
    if (heap.empty() || heap[0].value == -INFINITY) return -1;
    std::pop_heap(heap.begin(), heap.end());
    const auto [value, from] = heap.back();
    const i64 start = from / TILE * TILE, end = std::min(start + TILE, size);
    const i64 token = std::find(x + from, x + end - 1, value) - x, tie = std::find(x + token + 1, x + end, value) - x;
    Floats below = splat(-INFINITY);
    for (i64 at = start; at < end; at += LANES) {
      const Floats part = load_up_to(x + at, end - at, -INFINITY);
      below = part < value ? larger(part, below) : below;
    }
    heap.back() = tie < end ? Entry{value, tie} : Entry{largest(below), start};
    std::push_heap(heap.begin(), heap.end());
    return token;
  }
};

inline float normalized(float logit, float lse) { return logit == -INFINITY ? logit : logit - lse; }

// `blocked` is None or [rows, vocab].
inline Arg vocab_scan(Arg args) {
  const auto logits = Tensor<float, 2>(args[0].named("logits")).dense();
  const i64 rows = logits.shape[0], vocab = logits.shape[1], k = args[1].integer();
  const auto blocked = Tensor<bool, 2>(args[2].named("blocked")).dense();
  if (blocked.given()) blocked.shaped({rows, vocab});
  const Tensor<i64, 2> pick = args[3].named("pick");
  const auto lse = empty<float>(rows);
  const auto ids = empty<i64>(rows, k);
  const auto logprobs = empty<float>(rows, k), picked = empty<float>(rows, pick.shape[1]);
  parallel_for(rows, 8.0 * vocab, [&](i64 row) {
    const auto x = logits[row];
    Ranked ranked(x.data, vocab);
    lse[row] = ranked.logsumexp();
    std::vector<float> open(blocked.given() && k ? vocab : 0);
    if (!open.empty()) {
      const auto* closed = reinterpret_cast<const uint8_t*>(blocked[row].data);
      for (i64 at = 0; at < vocab; at++) open[at] = closed[at] ? -INFINITY : x.data[at];
      ranked = Ranked(open.data(), vocab);
    }
    const auto score = [&](i64 token) { return token < 0 ? -INFINITY : normalized(x[token], lse[row]); };
    for (i64 at = 0; at < k; at++) logprobs[row][at] = score(ids[row][at] = ranked.next());
    for (i64 at = 0; at < pick.shape[1]; at++) picked[row][at] = score(pick[row][at]);
  });
  return tuple(lse, ids, logprobs, picked);
}
