// Recurrent layers on forked state. Threads share out the channels or the heads, and each takes the rows in order, so a
// row sees what earlier ones have written. The references are in recurrent.py.
#pragma once
#include "matrix.h"
#include "threads.h"

// The state that each row goes on from, and the one that it writes. Null is zeros, and padding.
struct StateRows {
  std::vector<const float*> reads;
  std::vector<float*> writes;
  i64 width = INT64_MAX;  // of the shortest

  explicit StateRows(Arg arg) {
    if (!arg.given()) return;
    const Arg list = arg["states"], from = arg["reads"], to = arg["writes"];
    std::vector<float*> states;
    for (int at = 0; at < list.size(); at++) {
      const auto state = Tensor<float, 1>(list[at]).dense();
      states.push_back(state.data), width = std::min(width, state.size());
    }
    const auto state = [&](i64 at) { return at < 0 ? nullptr : states.at(at); };
    require(from.size() == to.size(), "the states' reads and writes differ in number");
    for (int row = 0; row < from.size(); row++)
      reads.push_back(state(from[row].integer())), writes.push_back(state(to[row].integer()));
  }

  void check(i64 rows, i64 offset, i64 size) const {
    require(i64(reads.size()) == rows, "the states and the rows differ in number");
    require(offset >= 0 && offset <= width - size, "a layer's part lies outside the states");
  }
};

struct Convolution {
  Rows weight;  // [taps, channels]
  const float* bias;
  i64 offset;

  explicit Convolution(Arg arg) : weight(rows_of(arg["weight"])), offset(arg["offset"].integer()) {
    require(weight.count > 0, "a convolution needs a tap");
    bias = vector_of(arg["bias"], weight.width);
  }

  void check(const StateRows& states, i64 rows, i64 width) const {
    require(width == weight.width, "a convolution does not fit its inputs");
    states.check(rows, offset, (weight.count - 1) * width);
  }

  // Every thread of the team calls it. `out` may be `x`.
  void run(const StateRows& states, Rows x, Rows out) const {
    constexpr i64 piece = 256;
    const i64 last = weight.count - 1;
#pragma omp for
    for (i64 start = 0; start < x.width; start += piece) {
      for (i64 row = 0; row < x.count; row++) {
        const float* from = states.reads[row];
        float* to = states.writes[row];
        for (i64 at = start, end = std::min(start + piece, x.width); at < end; at += LANES) {
          Floats total = bias && to ? load_up_to(bias + at, end - at) : Floats{};
          for (i64 tap = 0; to && tap <= last; tap++) {
            const i64 place = offset + tap * x.width + at;
            const Floats input = tap == last ? load_up_to(x[row] + at, end - at)
                                 : from      ? load_up_to(from + place, end - at)
                                             : Floats{};
            total += input * load_up_to(weight[tap] + at, end - at);
            if (tap) store_up_to(to + place - x.width, end - at, input);
          }
          store_up_to(out[row] + at, end - at, total);
        }
      }
    }
  }
};

struct DeltaRule {
  static constexpr i64 MAX_DIM = 512;
  i64 heads, key_heads, key_dim, value_dim, offset;
  const float *rate, *rate_bias;

  explicit DeltaRule(Arg arg) : heads(Tensor<float, 1>(arg["rate"]).size()), key_heads(arg["key_heads"].integer()) {
    key_dim = arg["key_dim"].integer(), value_dim = arg["value_dim"].integer(), offset = arg["offset"].integer();
    rate = vector_of(arg["rate"], heads), rate_bias = vector_of(arg["rate_bias"], heads);
    require(heads > 0 && key_heads > 0 && heads % key_heads == 0,
            "the value heads must be a multiple of the key heads");
    require(key_dim > 0 && key_dim <= MAX_DIM && value_dim > 0 && value_dim <= MAX_DIM, "a head has 1 to 512 values");
  }

  void check(const StateRows& states, i64 rows, i64 inputs, i64 gates, i64 outputs) const {
    require(outputs == heads * value_dim && inputs == 2 * key_heads * key_dim + outputs && gates == 2 * heads,
            "the delta rule does not fit its inputs");
    states.check(rows, offset, heads * key_dim * value_dim);
  }

  // Every thread of the team calls it.
  void run(const StateRows& states, Rows x, Rows gates, Rows out) const {
#pragma omp for
    for (i64 head = 0; head < heads; head++) {
      const i64 place = offset + head * key_dim * value_dim, keys = key_heads * key_dim;
      for (i64 row = 0; row < x.count; row++) {
        float* result = out[row] + head * value_dim;
        if (!states.writes[row]) {
          std::fill_n(result, value_dim, 0);
          continue;
        }
        float* to = states.writes[row] + place;
        if (!states.reads[row]) std::fill_n(to, key_dim * value_dim, 0);
        const float *query = x[row] + head / (heads / key_heads) * key_dim,
                    time = gates[row][heads + head] + rate_bias[head];
        const float decay = std::exp(-rate[head] * (time > 20 ? time : std::log1p(std::exp(time))));
        update(states.reads[row] ? states.reads[row] + place : to, to, query, query + keys,
               x[row] + 2 * keys + head * value_dim, 1 / (1 + std::exp(-gates[row][head])), decay, result);
      }
    }
  }

  // One pass reads the state [key dim, value dim] for both the key and the query, and a second one writes it.
  void update(const float* from, float* to, const float* query, const float* key, const float* value, float beta,
              float decay, float* result) const {
    const auto dot = [&](const float* a, const float* b) {
      Floats total = {};
      for (i64 at = 0; at < key_dim; at += LANES)
        total += load_up_to(a + at, key_dim - at) * load_up_to(b + at, key_dim - at);
      return sum(total);
    };
    const float key_scale = 1 / std::sqrt(dot(key, key) + 1e-6f);
    const float query_scale = 1 / std::sqrt((dot(query, query) + 1e-6f) * key_dim);
    const i64 vectors = parts_of(value_dim, LANES);
    Floats by_key[MAX_DIM / LANES], by_query[MAX_DIM / LANES], change[MAX_DIM / LANES];
    std::fill_n(by_key, vectors, Floats{}), std::fill_n(by_query, vectors, Floats{});
    for (i64 i = 0; i < key_dim; i++) {
      const Floats k = splat(key[i]), q = splat(query[i]);
      for (i64 v = 0, at = 0; v < vectors; v++, at += LANES) {
        const Floats state = load_up_to(from + i * value_dim + at, value_dim - at);
        by_key[v] += state * k, by_query[v] += state * q;
      }
    }
    const float overlap = dot(query, key);
    for (i64 v = 0, at = 0; v < vectors; v++, at += LANES) {
      change[v] = (load_up_to(value + at, value_dim - at) - by_key[v] * (decay * key_scale)) * (beta * key_scale);
      store_up_to(result + at, value_dim - at, (by_query[v] * decay + change[v] * overlap) * query_scale);
    }
    for (i64 i = 0; i < key_dim; i++) {
      const Floats k = splat(key[i]);
      for (i64 v = 0, at = 0; v < vectors; v++, at += LANES) {
        const i64 place = i * value_dim + at;
        store_up_to(to + place, value_dim - at, load_up_to(from + place, value_dim - at) * decay + change[v] * k);
      }
    }
  }
};

inline Arg convolve(Arg args) {
  const Rows x = rows_of(args[0].named("x"));
  const Convolution convolution(args[1]);
  const StateRows states(args[2]);
  convolution.check(states, x.count, x.width);
  const auto out = empty<float>(x.count, x.width);
  const Rows to = rows_of(out);
  on_threads(threads_for(4.0 * x.count * x.width), [&] { convolution.run(states, x, to); });
  return out.source;
}

inline Arg delta_rule(Arg args) {
  const Rows x = rows_of(args[0].named("x")), gates = rows_of(args[1].named("gates"));
  const DeltaRule rule(args[2]);
  const StateRows states(args[3]);
  require(gates.count == x.count, "the gates and the inputs differ in rows");
  rule.check(states, x.count, x.width, gates.width, rule.heads * rule.value_dim);
  const auto out = empty<float>(x.count, rule.heads * rule.value_dim);
  const Rows to = rows_of(out);
  on_threads(threads_for(3.0 * x.count * to.width * rule.key_dim), [&] { rule.run(states, x, gates, to); });
  return out.source;
}
