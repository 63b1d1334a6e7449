// Linear layers in 8 bits. Weights and inputs have a scale for each GROUP inputs. linear.py has the reference, and
// packs the weights.
#pragma once
#include "bytes.h"
#include "matrix.h"

class Int8Linear {
  static constexpr int GROUP = 64, PANEL = 2 * LANES;  // inputs; outputs
  static constexpr i64 ROW_BLOCK = 30 * INT8_ROWS;

  struct Group {  // of one row
    int8_t bytes[GROUP];
    float scale;
    i32 start;  // of its sums, which takes the weights' BYTE_OFFSET out again
  };

  struct Part {
    const uint8_t* weights;  // [panels, groups, GROUP / 4, PANEL, 4], each plus 128
    const bfloat16* scales;  // [panels, groups, PANEL]
    const float* bias;       // [count]
    i64 count, first_output;
  };
  std::vector<Part> parts;
  const float *mean, *shrink;  // [inputs]
  i64 groups;

 public:
  i64 inputs, outputs = 0;

  explicit Int8Linear(Arg matmul) {
    const Arg weights = matmul["weights"], biases = matmul["biases"];
    inputs = Tensor<float, 1>(matmul["mean"]).size(), groups = parts_of(inputs, GROUP);
    for (int at = 0; at < weights.size(); at++) {
      const i64 count = Tensor<float, 1>(biases[at]).size(), panels = parts_of(count, PANEL);
      const Tensor<uint8_t, 5> packed = weights[at]["packed"].contiguous();
      const Tensor<bfloat16, 3> scales = weights[at]["scales"].contiguous();
      parts.push_back({packed.shaped({panels, groups, GROUP / 4, PANEL, 4}).data,
                       scales.shaped({panels, groups, PANEL}).data, vector_of(biases[at], count), count, outputs});
      outputs += count;
    }
    require(inputs > 0 && outputs > 0 && matmul["shrink"].given(), "a linear layer needs weights");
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
      for (const Part& part : parts) {
        const Rows own{out[first] + part.first_output, std::min(ROW_BLOCK, x.count - first), 0, out.stride};
        multiply(part, quantized + first * groups, own, add);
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
    Floats total = {};
    to.scale = round_to_bytes<GROUP>(values, to.bytes, [&](int, Floats whole) { total += whole; });
    to.start = -BYTE_OFFSET * i32(sum(total));
  }

  void multiply(const Part& part, const Group* x, Rows out, bool add) const {
    const i64 tiles = parts_of(out.count, INT8_ROWS), panel_bytes = groups * GROUP * PANEL;
#pragma omp for schedule(guided, 2) nowait
    for (i64 panel = 0; panel < parts_of(part.count, PANEL); panel++) {
      Prefetch ahead{uintptr_t(part.weights) + panel * panel_bytes + (tiles > 1 ? panel_bytes : PREFETCH_DISTANCE),
                     uintptr_t(parts_of(4 * PANEL, tiles))};
      for (i64 row = 0; row < out.count; row += INT8_ROWS) {
        with_constant<INT8_ROWS>(out.count - row, [&](auto rows) {
          tile<rows>(part, panel, x + row * groups, {out[row], rows, part.count, out.stride}, add, ahead);
        });
      }
    }
  }

  template <int R>
  [[gnu::noinline]] void tile(const Part& part, i64 panel, const Group* x, Rows out, bool add, Prefetch& ahead) const {
    const uint8_t* w = part.weights + panel * groups * GROUP * PANEL;
    const bfloat16* scale = part.scales + panel * groups * PANEL;
    auto [next, pace] = ahead;
    Floats total[R][2] = {};
    for (i64 g = 0; g < groups; g++, x += INT8_ROWS, scale += PANEL) {
      Dot<255> dot[R][2];
      UNROLLED for (int r = 0; r < R; r++) dot[r][0].total = dot[r][1].total = Ints{} + x[r].start;
      prefetch(uintptr_t(scale) + 256);
#pragma GCC unroll 2
      for (int at = 0; at < GROUP; at += 4, w += 4 * PANEL, next += pace) {
        UNROLLED for (int line = 0; line < 4 * PANEL; line += 64) prefetch(next + line);
        const Ints left = Ints(load<Words>(w) ^ each_byte(128 - BYTE_OFFSET));
        const Ints right = Ints(load<Words>(w + 4 * LANES) ^ each_byte(128 - BYTE_OFFSET));
        UNROLLED for (int r = 0; r < R; r++) {
          const Ints input = Ints{} + load<i32>(x[r].bytes + at);
          dot[r][0].add(left, input), dot[r][1].add(right, input);
        }
      }
      UNROLLED for (int r = 0; r < R; r++) {
        UNROLLED for (int h = 0; h < 2; h++) total[r][h] += dot[r][h].sum() * (widen(scale + h * LANES) * x[r].scale);
      }
    }
    ahead.next = next;
    for (i64 h = 0, n = panel * PANEL; h < 2 && n < out.width; h++, n += LANES) {
      for (int r = 0; r < R; r++) {
        const Floats before = add ? load_up_to(out[r] + n, out.width - n) : Floats{};
        store_up_to(out[r] + n, out.width - n, total[r][h] + load_up_to(part.bias + n, out.width - n) + before);
      }
    }
  }
};
