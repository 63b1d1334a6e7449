// Linear layers in 8 bits. Weights and inputs have a scale for each GROUP inputs. linear.py has the reference, and
// packs the weights.
#pragma once
#include "matrix.h"

class Int8Linear {
  static constexpr int GROUP = 64, PANEL = 2 * LANES;  // inputs; outputs
  static constexpr i64 ROW_BLOCK = 30 * INT8_ROWS;

  struct Group {  // of one row
    int8_t bytes[GROUP];
    float scale;
    i32 start;  // of its sums, which takes the 128 that was added to each weight out again
  };

  const uint8_t* weights;                      // [panels, groups, GROUP / 4, PANEL, 4]
  const float *scales, *bias, *mean, *shrink;  // [panels, groups, PANEL]; [outputs]; [inputs]; [inputs]
  i64 groups, panels;

 public:
  i64 inputs, outputs;

  explicit Int8Linear(Arg matmul) {
    inputs = Tensor<float, 1>(matmul["mean"]).size(), outputs = Tensor<float, 1>(matmul["bias"]).size();
    require(inputs > 0 && outputs > 0 && matmul["shrink"].given(), "a linear layer needs weights");
    groups = parts_of(inputs, GROUP), panels = parts_of(outputs, PANEL);
    weights = Tensor<uint8_t, 5>(matmul["packed"].contiguous()).shaped({panels, groups, GROUP / 4, PANEL, 4}).data;
    scales = Tensor<float, 3>(matmul["scales"].contiguous()).shaped({panels, groups, PANEL}).data;
    bias = vector_of(matmul["bias"], outputs);
    mean = vector_of(matmul["mean"], inputs), shrink = vector_of(matmul["shrink"], inputs);
  }

  i64 scratch_size(i64 rows) const { return round_up(rows, INT8_ROWS) * groups * sizeof(Group) / sizeof(float); }

  // Every thread of the team calls it.
  void run(Rows x, Rows out, bool add, float* scratch) const {
    Group* const quantized = reinterpret_cast<Group*>(scratch);  // [tile, group, row of the tile]
#pragma omp for
    for (i64 row = 0; row < x.count; row++)
      for (i64 g = 0; g < groups; g++)
        quantize(x[row], g * GROUP, quantized[(row / INT8_ROWS * groups + g) * INT8_ROWS + row % INT8_ROWS]);
    for (i64 first = 0; first < x.count; first += ROW_BLOCK) {
      const i64 last = std::min(x.count, first + ROW_BLOCK);
      const uintptr_t pace = parts_of(4 * PANEL, parts_of(last - first, INT8_ROWS));
#pragma omp for schedule(guided, 2) nowait
      for (i64 panel = 0; panel < panels; panel++) {
        uintptr_t ahead = uintptr_t(weights) + panel * groups * GROUP * PANEL +
                          (last - first > INT8_ROWS ? groups * GROUP * PANEL : 2048 + PREFETCH_LEAD);
        for (i64 row = first; row < last; row += INT8_ROWS) {
          with_constant<INT8_ROWS>(last - row, [&](auto rows) {
            tile<rows>(panel, quantized + row * groups, {out[row], rows, outputs, out.stride}, add, ahead, pace);
          });
        }
      }
    }
#pragma omp barrier
  }

 private:
  void quantize(const float* x, i64 first, Group& to) const {
    float values[GROUP] = {};
    for (i64 at = first; at < std::min(inputs, first + GROUP); at += LANES) {
      const auto part = [&](const float* from) { return load_up_to(from + at, inputs - at); };
      store(values + at - first, (part(x) - part(mean)) * part(shrink));
    }
    Floats peak = splat(1e-30f), faults = {};
    for (int at = 0; at < GROUP; at += 2 * LANES) {
      const Floats a = load(values + at), b = load(values + at + LANES);
      peak = larger(larger(magnitude(a), magnitude(b)), larger(magnitude(pair_sums(a, b)), peak));  // see dot4
      faults += a * 0 + b * 0;
    }
    const float factor = 127 / largest(peak), fault = sum(faults);  // NaN, if a value is not finite
    Floats total = {};
    for (int at = 0; at < GROUP; at += LANES) {
      const Floats whole = fault == 0 ? rounded(load(values + at) * factor) : Floats{};
      store(values + at, whole), total += whole;
    }
    for (int at = 0; at < GROUP; at++) to.bytes[at] = int8_t(i32(values[at]));
    to.scale = largest(peak) / 127 + fault, to.start = -128 * i32(sum(total));
  }

  template <int R>
  [[gnu::noinline]] void tile(i64 panel, const Group* x, Rows out, bool add, uintptr_t& ahead, uintptr_t pace) const {
    const uint8_t* w = weights + panel * groups * GROUP * PANEL;
    const float* scale = scales + panel * groups * PANEL;
    uintptr_t next = ahead;
    Floats total[R][2] = {};
    for (i64 g = 0; g < groups; g++, x += INT8_ROWS, scale += PANEL) {
      Ints dot[R][2];
      UNROLLED for (int r = 0; r < R; r++) dot[r][0] = dot[r][1] = Ints{} + x[r].start;
      prefetch(uintptr_t(scale) + 512);
#pragma GCC unroll 2
      for (int at = 0; at < GROUP; at += 4, w += 4 * PANEL, next += pace) {
        UNROLLED for (int line = 0; line < 4 * PANEL; line += 64) prefetch(next + line);
        const Ints left = load<Ints>(w), right = load<Ints>(w + 4 * LANES);
        UNROLLED for (int r = 0; r < R; r++) {
          const Ints input = Ints{} + load<i32>(x[r].bytes + at);
          dot[r][0] = dot4(dot[r][0], left, input), dot[r][1] = dot4(dot[r][1], right, input);
        }
      }
      UNROLLED for (int r = 0; r < R; r++) {
        UNROLLED for (int h = 0; h < 2; h++) total[r][h] +=
            __builtin_convertvector(dot[r][h], Floats) * (load(scale + h * LANES) * x[r].scale);
      }
    }
    ahead = next;
    for (i64 h = 0, n = panel * PANEL; h < 2 && n < outputs; h++, n += LANES) {
      for (int r = 0; r < R; r++) {
        const Floats before = add ? load_up_to(out[r] + n, outputs - n) : Floats{};
        store_up_to(out[r] + n, outputs - n, total[r][h] + load_up_to(bias + n, outputs - n) + before);
      }
    }
  }
};
