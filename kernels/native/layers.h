// The ops of a forward pass. Each reads and writes columns of one matrix of activations. The references are in
// layers.py.
#pragma once
#include <variant>

#include "attention.h"
#include "block_linear.h"
#include "int8.h"
#include "linear.h"
#include "recurrent.h"

// What changes from one pass to the next.
struct Pass {
  Rows activations, output;  // the second is the columns that follow the first
  Rows vectors;              // they stand in for the tokens, if they have data
  std::vector<i64> tokens, positions;
  std::vector<Rows> rotations;  // [positions, cosines and sines]
  std::vector<Attention> attentions;
  StateRows states;
  float* scratch = nullptr;
};

struct Extent {
  i64 output, width = 0;  // the first column of the output; the end of the last
};

struct Columns {
  i64 start = 0, width = 0;

  Columns(Arg slice, Extent& extent) {
    if (!slice.given()) return;
    start = slice["start"].integer();
    const i64 stop = slice["stop"].integer();
    require(start >= 0 && stop > start && stop < INT32_MAX, "an op's columns must be a slice that is not empty");
    require(stop <= extent.output || start >= extent.output, "an op's columns must not cross into the output");
    width = stop - start, extent.width = std::max(extent.width, stop);
  }

  Rows in(const Pass& pass) const {
    const i64 beyond = start - pass.activations.width;
    return beyond < 0 ? pass.activations.columns(start, width) : pass.output.columns(beyond, width);
  }
};

inline void check_indices(const char* name, const std::vector<i64>& indices, i64 offset, i64 size) {
  for (i64 index : indices)
    if (index < -offset || index >= size - offset) bad_index(name, index + offset, size);
}

// In each op, `check` runs before the pass and may throw. Then every thread of the team calls `run`.
struct Embed {
  Columns out;
  Weights table, positions;
  i64 offset;
  float token_scale, scale;

  Embed(Arg op, Extent& extent) : out(op["out"], extent), table(op["table"]), positions(op["positions"]) {
    offset = op["offset"].integer(), token_scale = op["token_scale"].real(), scale = op["scale"].real();
    require(table.width == out.width && (!positions.data || positions.width == out.width),
            "an embedding does not fit its columns");
  }

  void check(const Pass& pass) const {
    if (!pass.vectors.data) check_indices("the embedding", pass.tokens, 0, table.count);
    if (positions.data) check_indices("the positions", pass.positions, offset, positions.count);
    require(!pass.vectors.data || pass.vectors.width == out.width, "the vectors do not fit the embedding");
  }

  void run(const Pass& pass) const {
#pragma omp for
    for (i64 row = 0; row < pass.activations.count; row++) {
      for (i64 at = 0; at < out.width; at += LANES) {
        Floats x = pass.vectors.data ? load_up_to(pass.vectors[row] + at, out.width - at)
                                     : table.read(pass.tokens[row], at) * token_scale;
        x = x * scale + (positions.data ? positions.read(pass.positions[row] + offset, at) : Floats{});
        store_up_to(out.in(pass)[row] + at, out.width - at, x);
      }
    }
  }
};

struct Norm {
  Columns x, out;
  i64 size;
  const float *weight, *bias;
  float eps, offset, scale;
  bool centred, add;

  Norm(Arg op, Extent& extent)
      : x(op["x"], extent), out(op["out"], extent), size(Tensor<float, 1>(op["weight"]).size()) {
    weight = vector_of(op["weight"], size), bias = vector_of(op["bias"], size);
    eps = op["eps"].real(), offset = op["offset"].real(), scale = op["scale"].real(), centred = op["centred"].truth(),
    add = op["add"].truth();
    require(size > 0 && x.width % size == 0 && x.width == out.width, "a norm does not fit its columns");
  }

  void check(const Pass&) const {}

  void run(const Pass& pass) const {
#pragma omp for
    for (i64 row = 0; row < pass.activations.count; row++)
      for (i64 at = 0; at < x.width; at += size) normalize(x.in(pass)[row] + at, out.in(pass)[row] + at);
  }

  void normalize(const float* from, float* to) const {
    Floats total = {}, squares = {};
    for (i64 at = 0; centred && at < size; at += LANES) total += load_up_to(from + at, size - at);
    const float mean = sum(total) / size;
    for (i64 at = 0; at < size; at += LANES) {
      const Floats value = load_up_to(from + at, size - at, mean) - mean;
      squares += value * value;
    }
    const float factor = scale / std::sqrt(sum(squares) / size + eps);
    for (i64 at = 0; at < size; at += LANES) {
      const auto part = [&](const float* row) { return row ? load_up_to(row + at, size - at) : Floats{}; };
      store_up_to(to + at, size - at,
                  (part(from) - mean) * factor * (part(weight) + offset) + part(bias) + part(add ? to : nullptr));
    }
  }
};

using Matmul = std::variant<FloatLinear, Int8Linear, BlockLinear>;

inline Matmul matmul_of(Arg arg) {
  const Arg kind = arg["__class__"]["__name__"];
  if (kind.equals("Int8Weights")) return Int8Linear(arg);
  if (kind.equals("BlockWeights")) return BlockLinear(arg);
  return FloatLinear(arg);
}

struct Linear {
  Columns x, out;
  Matmul matmul;
  bool add;

  Linear(Arg op, Extent& extent)
      : x(op["x"], extent), out(op["out"], extent), matmul(matmul_of(op["matmul"])), add(op["add"].truth()) {
    const auto fits = [&](const auto& own) { return own.inputs == x.width && own.outputs == out.width; };
    require(std::visit(fits, matmul), "a linear layer does not fit its columns");
  }

  i64 scratch_size(i64 rows) const {
    return std::visit([&](const auto& own) { return own.scratch_size(rows); }, matmul);
  }

  void check(const Pass&) const {}

  void run(const Pass& pass) const {
    std::visit([&](const auto& own) { own.run(x.in(pass), out.in(pass), add, pass.scratch); }, matmul);
  }
};

struct Rotate {
  Columns x;
  i64 dim, table;

  Rotate(Arg op, Extent& extent) : x(op["x"], extent), dim(op["dim"].integer()), table(op["table"].integer()) {
    require(dim > 0 && x.width % dim == 0, "rotated columns must be whole heads");
  }

  void check(const Pass& pass) const {
    const Rows& turns = pass.rotations.at(table);
    require(turns.width <= dim && turns.width % 2 == 0, "the rotations do not fit the heads");
    check_indices("the rotations", pass.positions, 0, turns.count);
  }

  void run(const Pass& pass) const {
    const i64 half = pass.rotations[table].width / 2;
#pragma omp for
    for (i64 row = 0; row < pass.activations.count; row++) {
      const float* turn = pass.rotations[table][pass.positions[row]];
      for (float *head = x.in(pass)[row], *end = head + x.width; head < end; head += dim) {
        for (i64 at = 0; at < half; at += LANES) {
          const auto part = [&](const float* from) { return load_up_to(from + at, half - at); };
          const Floats a = part(head), b = part(head + half), cos = part(turn), sin = part(turn + half);
          store_up_to(head + at, half - at, a * cos - b * sin);
          store_up_to(head + half + at, half - at, b * cos + a * sin);
        }
      }
    }
  }
};

struct Attend {
  Columns query, key, value, out;
  Attention::Options options;
  i64 pool, number;  // the second counts the pass's attention ops

  Attend(Arg op, Extent& extent, i64 number)
      : query(op["query"], extent),
        key(op["key"], extent),
        value(op["value"], extent),
        out(op["out"], extent),
        options(op["options"]),
        pool(op["pool"].integer()),
        number(number) {
    require(key.width == value.width && query.width == out.width, "attention does not fit its columns");
  }

  void check(const Pass&) const {}

  void run(const Pass& pass) const {
    pass.attentions[number].run(query.in(pass), key.in(pass), value.in(pass), out.in(pass), pass.scratch);
  }
};

struct Activate {
  Columns x, times;
  Floats (*function)(Floats);
  float cap;

  Activate(Arg op, Extent& extent) : x(op["x"], extent), times(op["times"], extent), cap(op["cap"].real()) {
    const Arg kind = op["kind"];
    function = kind.equals("silu")        ? silu
               : kind.equals("gelu_tanh") ? gelu_tanh
               : kind.equals("gelu")      ? gelu
               : kind.equals("relu")      ? relu
               : kind.equals("tanh")      ? squash
               : kind.equals("sigmoid")   ? sigmoid
               : kind.equals("identity")  ? identity
                                          : nullptr;
    require(function, "unknown activation");
    require(!times.width || times.width == x.width, "a gate does not fit its columns");
  }

  static Floats squash(Floats x) { return tanh(x); }
  static Floats identity(Floats x) { return x; }
  static Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }
  static Floats relu(Floats x) { return larger(Floats{}, x); }
  static Floats silu(Floats x) { return x / (1 + exp(-x)); }
  static Floats gelu_tanh(Floats x) { return x / (1 + exp(-1.5957691216f * (x + 0.044715f * x * x * x))); }

  // By Abramowitz and Stegun's formula 7.1.26 for erf, whose error is below 1.5e-7.
  static Floats gelu(Floats x) {
    const Floats t = 1 / (1 + 0.3275911f * 0.70710678f * magnitude(x));
    Floats series = splat(1.061405429f);
    UNROLLED for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = series * t + term;
    const Floats tail = 0.5f * series * t * exp(-0.5f * x * x);
    return x * (x > 0 ? 1 - tail : tail);
  }

  void check(const Pass&) const {}

  void run(const Pass& pass) const {
    constexpr i64 piece = 256;  // so that threads share a single row too
    const i64 pieces = parts_of(x.width, piece);
    const float shrink = 1 / cap;
#pragma omp for
    for (i64 item = 0; item < pass.activations.count * pieces; item++) {
      float *row = x.in(pass)[item / pieces], *factors = times.in(pass)[item / pieces];
      for (i64 at = item % pieces * piece, end = std::min(at + piece, x.width); at < end; at += LANES) {
        const Floats y = function(load_up_to(row + at, end - at) * shrink) * cap;
        store_up_to(row + at, end - at, times.width ? y * load_up_to(factors + at, end - at) : y);
      }
    }
  }
};

struct Copy {
  Columns x, out;
  float scale;

  Copy(Arg op, Extent& extent) : x(op["x"], extent), out(op["out"], extent), scale(op["scale"].real()) {
    require(x.width == out.width, "a copy does not fit its columns");
  }

  void check(const Pass&) const {}

  void run(const Pass& pass) const {
#pragma omp for
    for (i64 row = 0; row < pass.activations.count; row++)
      for (i64 at = 0; at < x.width; at += LANES)
        store_up_to(out.in(pass)[row] + at, x.width - at, load_up_to(x.in(pass)[row] + at, x.width - at) * scale);
  }
};

struct Convolve {
  Columns x;
  Convolution convolution;

  Convolve(Arg op, Extent& extent) : x(op["x"], extent), convolution(op["convolution"]) {}
  void check(const Pass& pass) const { convolution.check(pass.states, pass.activations.count, x.width); }
  void run(const Pass& pass) const { convolution.run(pass.states, x.in(pass), x.in(pass)); }
};

struct Recur {
  Columns x, gates, out;
  DeltaRule rule;

  Recur(Arg op, Extent& extent)
      : x(op["x"], extent), gates(op["gates"], extent), out(op["out"], extent), rule(op["rule"]) {}
  void check(const Pass& pass) const {
    rule.check(pass.states, pass.activations.count, x.width, gates.width, out.width);
  }
  void run(const Pass& pass) const { rule.run(pass.states, x.in(pass), gates.in(pass), out.in(pass)); }
};

using Op = std::variant<Embed, Norm, Linear, Rotate, Attend, Activate, Copy, Convolve, Recur>;
