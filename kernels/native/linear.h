// Linear layers on weights as the checkpoint has them, [outputs, inputs], so that no second copy is needed. Half
// precision is widened in registers, and all arithmetic is float32. The reference is in linear.py.
#pragma once
#include "matrix.h"

class FloatLinear {
  static constexpr int STEP = 2 * LANES;             // inputs in one turn of a tile's loop
  static constexpr i64 DEPTH = 1024;                 // inputs of a tile, whose rows then stay in the L1 cache
  static constexpr i64 BLOCK = 12;                   // outputs whose weights serve every row before the next are read
  static constexpr i64 ROW_BLOCK = 16 * FLOAT_ROWS;  // rows that stay in the L2 cache

  struct Part {
    Weights weight;
    const float* bias;
    i64 first_output;
  };
  std::vector<Part> parts;

 public:
  i64 inputs = 0, outputs = 0;

  explicit FloatLinear(Arg matmul) {
    const Arg weights = matmul["weights"], biases = matmul["biases"];
    for (int at = 0; at < weights.size(); at++) {
      const Weights weight(weights[at]);
      parts.push_back({weight, vector_of(biases[at], weight.count), outputs});
      inputs = parts[0].weight.width, outputs += weight.count;
      require(weight.width == inputs && weight.type == parts[0].weight.type, "merged weights differ in width or dtype");
    }
    require(inputs > 0, "a linear layer needs weights");
  }

  i64 scratch_size(i64 rows) const { return round_up(rows, FLOAT_ROWS) * round_up(inputs, STEP); }

  // Every thread of the team calls it.
  void run(Rows x, Rows out, bool add, float* scratch) const {
#pragma omp for
    for (i64 row = 0; row < x.count; row++) pack(x[row], packed(scratch, row));
    for (i64 first = 0; first < x.count; first += ROW_BLOCK) {
      for (const Part& part : parts) {
        const Rows own{out[first] + part.first_output, std::min(ROW_BLOCK, x.count - first), 0, out.stride};
        part.weight.visit([&](auto* weights) { multiply(part, weights, packed(scratch, first), own, add); });
      }
    }
#pragma omp barrier
  }

 private:
  // The inputs are packed as [tile, step, row of the tile, STEP], and filled up with zeros.
  float* packed(float* scratch, i64 row) const {
    return scratch + row / FLOAT_ROWS * FLOAT_ROWS * round_up(inputs, STEP) + row % FLOAT_ROWS * STEP;
  }

  void pack(const float* x, float* to) const {
    const bool paired = parts[0].weight.type == type_of<bfloat16>();
    for (i64 at = 0; at < inputs; at += STEP, to += FLOAT_ROWS * STEP) {
      float last[STEP] = {};
      const float* from = x + at;
      if (inputs - at < STEP) std::copy(from, x + inputs, last), from = last;
      if (!paired) std::memcpy(to, from, sizeof last);
      if (paired)
        for (int lane = 0; lane < LANES; lane++) to[lane] = from[2 * lane], to[LANES + lane] = from[2 * lane + 1];
    }
  }

  // Half of a step's weights. A bfloat16 is the top of a float32, so the even ones take a shift and the odd a mask.
  template <class W>
  static Floats half_step(const W* w, int half) {
    if constexpr (std::is_same_v<W, bfloat16>) return Floats(half ? load<Words>(w) & 0xFFFF0000 : load<Words>(w) << 16);
    return widen(w + half * LANES);
  }

  template <class W>
  void multiply(const Part& part, const W* weights, float* x, Rows out, bool add) const {
    const i64 count = part.weight.count, stride = part.weight.stride, tiles = parts_of(out.count, FLOAT_ROWS);
    const i64 block = tiles == 1 ? FLOAT_OUTPUTS : BLOCK,
              depth = round_up(parts_of(inputs, parts_of(inputs, DEPTH)), STEP);
#pragma omp for schedule(guided, 2) nowait
    for (i64 first = 0; first < count; first += block) {
      Prefetch ahead{uintptr_t(weights) + (first + block) * stride * sizeof(W) + (tiles == 1) * PREFETCH_LEAD,
                     uintptr_t(parts_of(FLOAT_OUTPUTS * STEP * sizeof(W), tiles))};
      for (i64 start = 0; start < inputs; start += depth) {
        for (i64 row = 0; row < out.count; row += FLOAT_ROWS) {
          with_constant<FLOAT_ROWS>(out.count - row, [&](auto rows) {
            for (i64 n = first; n < std::min(first + block, count); n += FLOAT_OUTPUTS) {
              const W* w[FLOAT_OUTPUTS];
              float dots[round_up(FLOAT_OUTPUTS * rows, 4)];
              UNROLLED for (int c = 0; c < FLOAT_OUTPUTS; c++) w[c] =
                  weights + std::min(n + c, count - 1) * stride + start;
              tile<rows>(w, packed(x, row) + start * FLOAT_ROWS, std::min(depth, inputs - start), ahead, dots);
              for (int c = 0; c < std::min<i64>(FLOAT_OUTPUTS, count - n); c++) {
                const float bias = part.bias && !start ? part.bias[n + c] : 0;
                UNROLLED for (int r = 0; r < decltype(rows)::value; r++) {
                  float& to = out[row + r][n + c];
                  to = dots[r * FLOAT_OUTPUTS + c] + bias + (add || start ? to : 0);
                }
              }
            }
          });
        }
      }
    }
  }

  // `dots` gets [R, FLOAT_OUTPUTS] products of `depth` inputs.
  template <int R, class W>
  [[gnu::always_inline]] static void tile(const W* const* w, const float* x, i64 depth, Prefetch& ahead, float* dots) {
    Floats total[round_up(R * FLOAT_OUTPUTS, 4)] = {};
    const auto step = [&](auto weights_of) __attribute__((always_inline)) {
      UNROLLED for (int half = 0; half < 2; half++) {
        Floats weight[FLOAT_OUTPUTS];
        UNROLLED for (int c = 0; c < FLOAT_OUTPUTS; c++) weight[c] = half_step(weights_of(c), half);
        UNROLLED for (int r = 0; r < R; r++) {
          const Floats input = in_register(load(x + r * STEP + half * LANES));
          UNROLLED for (int c = 0; c < FLOAT_OUTPUTS; c++) total[r * FLOAT_OUTPUTS + c] += weight[c] * input;
        }
      }
    };
    i64 at = 0;
    for (; at + STEP <= depth; at += STEP, x += FLOAT_ROWS * STEP, ahead.next += ahead.pace) {
      UNROLLED for (size_t line = 0; line < FLOAT_OUTPUTS * STEP * sizeof(W); line += 64) prefetch(ahead.next + line);
      step([&](int c) { return w[c] + at; });
    }
    if (at < depth) {
      W last[FLOAT_OUTPUTS][STEP];
      for (int c = 0; c < FLOAT_OUTPUTS; c++)
        for (int i = 0; i < STEP; i++) last[c][i] = at + i < depth ? w[c][at + i] : W{};
      step([&](int c) { return last[c]; });
    }
    UNROLLED for (int i = 0; i < R * FLOAT_OUTPUTS; i += 4)
        store(dots + i, sums(total[i], total[i + 1], total[i + 2], total[i + 3]));
  }
};
