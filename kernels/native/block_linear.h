// Linear layers on weights in blocks. Inputs are rounded to 8 bits, and each lane sums for one output. The reference is
// in linear.py.
#pragma once
#include "blocks.h"

class BlockLinear {
  static constexpr int GROUP = 32;
  static constexpr int STREAMS = 2;  // a Zen 3 core reads memory a sixth faster in two places at once than in one
  static constexpr i64 ROW_BLOCK = 128 / BLOCK_TILE_ROWS * BLOCK_TILE_ROWS;

  struct Group {  // of one row
    int8_t bytes[GROUP];
    float scale, sum, halves[2];  // the sums of the rounded inputs, and of each half of them, times the scale
  };

  struct Part {
    Blocks weight;
    const float* bias;
    i64 first_output;
  };
  std::vector<Part> parts;
  i64 groups;

 public:
  i64 inputs = 0, outputs = 0;

  explicit BlockLinear(Arg matmul) {
    const Arg weights = matmul["weights"], biases = matmul["biases"];
    for (int at = 0; at < weights.size(); at++) {
      const Blocks weight(weights[at]);
      parts.push_back({weight, vector_of(biases[at], weight.count), outputs});
      inputs = parts[0].weight.width, outputs += weight.count;
      require(weight.width == inputs, "merged weights differ in width");
    }
    require(inputs > 0, "a linear layer needs weights");
    groups = inputs / GROUP;
  }

  i64 scratch_size(i64 rows) const { return round_up(rows, BLOCK_TILE_ROWS) * groups * sizeof(Group) / sizeof(float); }

  // Every thread of the team calls it.
  void run(Rows x, Rows out, bool add, float* scratch) const {
    Group* const rounded = reinterpret_cast<Group*>(scratch);  // [tile, group, row of the tile]
#pragma omp for collapse(2)
    for (i64 row = 0; row < x.count; row++) {
      for (i64 g = 0; g < groups; g++) {
        const i64 first = row / BLOCK_TILE_ROWS * BLOCK_TILE_ROWS,
                  rows = std::min<i64>(BLOCK_TILE_ROWS, x.count - first);
        quantize(x[row] + g * GROUP, rounded[first * groups + g * rows + row - first]);
      }
    }
    for (i64 first = 0; first < x.count; first += ROW_BLOCK) {
      for (const Part& part : parts) {
        const Rows own{out[first] + part.first_output, std::min(ROW_BLOCK, x.count - first), 0, out.stride};
        std::visit([&](auto type) { multiply<decltype(type)>(part, rounded + first * groups, own, add); },
                   part.weight.type);
      }
    }
#pragma omp barrier
  }

 private:
  static void quantize(const float* x, Group& to) {
    Floats halves[2] = {};
    to.scale = round_to_bytes<GROUP>(x, to.bytes, [&](int at, Floats whole) { halves[2 * at / GROUP] += whole; });
    to.halves[0] = sum(halves[0]) * to.scale, to.halves[1] = sum(halves[1]) * to.scale;
    to.sum = to.halves[0] + to.halves[1];
  }

  template <class Type>
  static constexpr int GROUP_BYTES = parts_of(LANES * Type::BYTES * Type::GROUP, Type::INPUTS);

  // Each item is one panel from each of STREAMS equal runs.
  template <class Type>
  void multiply(const Part& part, const Group* x, Rows out, bool add) const {
    const Blocks& weight = part.weight;
    const i64 tiles = parts_of(out.count, BLOCK_TILE_ROWS), run = parts_of(weight.panels, STREAMS);
    const i64 pace = parts_of(GROUP_BYTES<Type>, tiles), prefetched = pace * inputs / Type::GROUP;  // by one tile
#pragma omp for schedule(guided, 2) nowait
    for (i64 item = 0; item < run; item++) {
      const uint8_t* w[STREAMS];
      for (int s = 0; s < STREAMS; s++)
        w[s] = weight.data + std::min(item + s * run, weight.panels - 1) * weight.panel_bytes;
      Prefetch ahead{tiles > 1 ? weight.panel_bytes : PREFETCH_DISTANCE + 1024, uintptr_t(pace)};
      for (i64 row = 0; row < out.count; row += BLOCK_TILE_ROWS, ahead.next += prefetched) {
        Floats total[STREAMS][BLOCK_TILE_ROWS];
        with_constant<BLOCK_TILE_ROWS>(out.count - row,
                                       [&](auto rows) { tile<Type, rows>(w, x + row * groups, ahead, total); });
        for (i64 s = 0, n = item * LANES; n < weight.count; s++, n += run * LANES) {
          const i64 left = weight.count - n;
          const Floats bias = part.bias ? load_up_to(part.bias + n, left) : Floats{};
          for (i64 r = 0; r < std::min<i64>(BLOCK_TILE_ROWS, out.count - row); r++) {
            float* to = out[row + r] + n;
            store_up_to(to, left, total[s][r] + bias + (add ? load_up_to(to, left) : Floats{}));
          }
        }
      }
    }
  }

  // R rows by one panel of each stream. `ahead` is counted from the start of each panel.
  template <class Type, int R>
  [[gnu::noinline]] void tile(const uint8_t* const* panels, const Group* x, Prefetch ahead,
                              Floats (*out)[BLOCK_TILE_ROWS]) const {
    constexpr int GROUPS = Type::INPUTS / Type::GROUP, SPLIT = GROUP / Type::GROUP;
    constexpr int TURN = std::min(GROUPS, 2);  // a longer loop would not fit the cache of decoded instructions
    Floats total[STREAMS][R];
    const uint8_t* w[STREAMS];
    UNROLLED for (int p = 0; p < STREAMS; p++) {
      w[p] = panels[p];
      UNROLLED for (int r = 0; r < R; r++) total[p][r] = Floats{};
    }
    for (const Group* end = x + groups * R; x < end; x += GROUPS / SPLIT * R) {
      Floats scale[STREAMS][GROUPS], min[STREAMS][GROUPS];
      UNROLLED for (int p = 0; p < STREAMS; p++) Type::scales(lanes_of<Type>(w[p]), scale[p], min[p]);
#pragma GCC unroll 1
      for (size_t turn = 0; turn < GROUPS / TURN; turn++) {
        UNROLLED for (size_t in_turn = 0; in_turn < TURN; in_turn++, ahead.next += ahead.pace) {
          const size_t g = turn * TURN + in_turn;
          const Group* own = x + g / SPLIT * R;
          Dot<Type::MAX> dot[STREAMS][R];
          UNROLLED for (int p = 0; p < STREAMS; p++) {
            UNROLLED for (int line = 0; line < GROUP_BYTES<Type>; line += 64)
                prefetch(uintptr_t(w[p]) + ahead.next + line);
            UNROLLED for (int r = 0; r < R; r++) dot[p][r].total = Ints{};
          }
          asm volatile("" ::: "memory");  // or GCC keeps words for the next group, and runs out of registers
          UNROLLED for (int step = 0; step < Type::GROUP / 4; step++) {
            Ints quants[STREAMS];
            UNROLLED for (int p = 0; p < STREAMS; p++) quants[p] = Ints(Type::quants(lanes_of<Type>(w[p]), g, step));
            UNROLLED for (int r = 0; r < R; r++) {
              const Ints input = Ints{} + load<i32>(own[r].bytes + g % SPLIT * Type::GROUP + 4 * step);
              UNROLLED for (int p = 0; p < STREAMS; p++) dot[p][r].add(quants[p], input);
            }
          }
          UNROLLED for (int r = 0; r < R; r++) {
            const float sum = SPLIT == 1 ? own[r].sum : own[r].halves[g % SPLIT];
            UNROLLED for (int p = 0; p < STREAMS; p++) {
              const Floats kept = in_register(total[p][r] - min[p][g] * sum);
              total[p][r] = in_register(kept + dot[p][r].sum() * (scale[p][g] * own[r].scale));
            }
          }
        }
      }
      UNROLLED for (int p = 0; p < STREAMS; p++) w[p] += LANES * Type::BYTES;
      ahead.next -= LANES * Type::BYTES;
    }
    UNROLLED for (int p = 0; p < STREAMS; p++) { UNROLLED for (int r = 0; r < R; r++) out[p][r] = total[p][r]; }
  }
};
