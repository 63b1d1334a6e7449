// A matrix in blocks: packing it into panels of LANES rows, and reading its rows. The references are in blocks.py.
#pragma once
#include "block_types.h"
#include "matrix.h"
#include "threads.h"

struct Blocks {
  BlockType type;
  uint8_t* data;  // [panels, blocks of a row, LANES * bytes of a block]
  i64 count, width, panels, panel_bytes;

  explicit Blocks(Arg arg) : type(block_type(arg["kind"])), count(arg["outputs"].integer()) {
    const Tensor<uint8_t, 3> packed = arg["packed"];
    require(count > 0 && packed.shape[1] > 0, "blocks need weights");
    panels = parts_of(count, LANES), data = packed.data;
    std::visit(
        [&](auto own) {
          width = packed.shape[1] * own.INPUTS, panel_bytes = packed.shape[1] * LANES * own.BYTES;
          packed.shaped({panels, packed.shape[1], LANES * own.BYTES}).contiguous();
        },
        type);
  }

  // `to` gets `width` floats.
  void read(i64 row, float* to) const {
    std::visit([&](auto own) { read_as<decltype(own)>(row, to); }, type);
  }

  // `rows` [count, bytes of a row] are as a file has them. The last panel is filled up with copies of the last row.
  void write(const uint8_t* rows) const {
    std::visit([&](auto own) { write_as<decltype(own)>(rows); }, type);
  }

 private:
  template <class Type>
  void read_as(i64 row, float* to) const {
    constexpr int GROUPS = Type::INPUTS / Type::GROUP;
    const uint8_t* from = data + row / LANES * panel_bytes;
    const int lane = row % LANES;
    for (const float* end = to + width; to < end; from += LANES * Type::BYTES) {
      const Lanes block = lanes_of<Type>(from);
      Floats scale[GROUPS], min[GROUPS];
      Type::scales(block, scale, min);
      for (int g = 0; g < GROUPS; g++) {
        for (int step = 0; step < Type::GROUP / 4; step++) {
          const uint32_t four = Type::quants(block, g, step)[lane];
          for (int at = 0; at < 4; at++) {
            const uint8_t quant = four >> 8 * at;
            *to++ = (BYTE_OFFSET ? int(quant) : int(int8_t(quant))) * scale[g][lane] - min[g][lane];
          }
        }
      }
    }
  }

  template <class Type>
  void write_as(const uint8_t* rows) const {
    constexpr int HALF_BYTES = 2 * Type::HALVES, WORDS = (Type::BYTES - HALF_BYTES) / 4;
    constexpr int FIRST_WORD = Type::FIRST_HALF ? 0 : HALF_BYTES;
    const i64 row_bytes = panel_bytes / LANES;
    uint8_t* to = data;
    for (i64 first = 0; first < count; first += LANES) {
      for (i64 start = 0; start < row_bytes; start += Type::BYTES, to += LANES * Type::BYTES) {
        Words words[WORDS];
        for (int lane = 0; lane < LANES; lane++) {
          const uint8_t* from = rows + std::min(first + lane, count - 1) * row_bytes + start;
          for (int at = 0; at < Type::HALVES; at++)
            std::memcpy(to + 2 * (at * LANES + lane), from + Type::FIRST_HALF + 2 * at, 2);
          UNROLLED for (int at = 0; at < WORDS; at++) words[at][lane] = load<uint32_t>(from + FIRST_WORD + 4 * at);
        }
        if constexpr (std::is_same_v<Type, Q5_0> || std::is_same_v<Type, Q6_K>) Type::rearrange(words);
        std::memcpy(to + HALF_BYTES * LANES, words, sizeof words);
      }
    }
  }
};

// On one thread, since a loader reads several tensors at a time.
inline Arg write_blocks(Arg args) {
  const Blocks blocks(args[0]);
  const Tensor<uint8_t, 2> rows = args[1].named("the rows").contiguous();
  rows.shaped({blocks.count, blocks.panel_bytes / LANES});
  on_threads(1, [&] { blocks.write(rows.data); });
  return {Py_None};
}

inline Arg read_blocks(Arg args) {
  const Blocks blocks(args[0]);
  const Tensor<i64, 1> rows = args[1].named("the rows");
  const auto out = empty<float>(rows.size(), blocks.width);
  parallel_for(rows.size(), 16.0 * blocks.width, [&](i64 at) {
    const i64 row = rows[at];
    if (row < 0 || row >= blocks.count) bad_index("the blocks", row, blocks.count);
    blocks.read(row, out.data + at * blocks.width);
  });
  return out.source;
}
