// GGUF's block types, each as a way to read the weights of LANES outputs at once. block_types.py has the references.
//
// In every type a weight is scale * quant - min, with one scale and one min for each GROUP inputs. `quants` gives a
// group's inputs from 4 * step on, as four bytes from 0 to MAX in each lane.
#pragma once
#include <variant>

#include "bytes.h"

// One block of each of LANES outputs: their float16 numbers as [HALVES, LANES], and their other bytes as
// [words, LANES, 4].
struct Lanes {
  const uint8_t *halves, *words;

  Floats half(int at) const { return widen(reinterpret_cast<const float16*>(halves) + at * LANES); }
  Words word(size_t at) const { return load<Words>(words + at * 4 * LANES); }
};

inline Words nibbles(Words x, int high) { return x >> 4 * high & each_byte(15); }
inline Floats byte_of(Words x, int at) { return __builtin_convertvector(Ints(x >> 8 * at & 255), Floats); }

// 32 inputs with one scale, whose quants are centred on ZERO.
template <int bytes, int max, int ZERO>
struct Centred {
  static constexpr int BYTES = bytes, INPUTS = 32, GROUP = 32, MAX = max, HALVES = 1, FIRST_HALF = 0;

  static void scales(Lanes block, Floats* scale, Floats* min) { *scale = block.half(0), *min = *scale * float(ZERO); }
};

struct Q4_0 : Centred<18, 15, 8> {
  static Words quants(Lanes block, int, int step) { return nibbles(block.word(step % 4), step / 4); }
};

struct IQ4_NL : Centred<18, 255, BYTE_OFFSET> {
  static Words quants(Lanes block, int, int step) {
    static constexpr int8_t values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return look_up(repeated(values) ^ each_byte(BYTE_OFFSET), Q4_0::quants(block, 0, step));
  }
};

struct Q5_0 : Centred<22, 31, 16> {
  // A file has the fifth bit of input i as bit i. Packed, each byte has those of its own place in the 8 steps.
  static void rearrange(Words* words) {
    Words moved = {};
    UNROLLED for (int i = 0; i < 32; i++) moved |= (words[0] >> i & 1) << (i % 4 * 8 + i / 4);
    words[0] = moved;
  }

  static Words quants(Lanes block, int, int step) {
    const Words fifth = step < 4 ? block.word(0) << (4 - step) : block.word(0) >> (step - 4);
    return nibbles(block.word(1 + step % 4), step / 4) | (fifth & each_byte(16));
  }
};

struct Q8_0 : Centred<34, 255, BYTE_OFFSET> {
  static Words quants(Lanes block, int, int step) { return block.word(step) ^ each_byte(BYTE_OFFSET); }
};

// Eight groups, whose scales and mins take six bits each.
template <int bytes, int max>
struct WithMins {
  static constexpr int BYTES = bytes, INPUTS = 256, GROUP = 32, MAX = max, HALVES = 2, FIRST_HALF = 0;

  static void scales(Lanes block, Floats* scale, Floats* min) {
    UNROLLED for (int part = 0; part < 2; part++) {
      const Words own = block.word(part), first = own & each_byte(63);
      const Words last = nibbles(block.word(2), part) | (own >> 2 & each_byte(48));
      Floats *to = part ? min : scale, unit = block.half(part);
      UNROLLED for (int g = 0; g < 4; g++) to[g] = byte_of(first, g) * unit, to[4 + g] = byte_of(last, g) * unit;
    }
  }
};

struct Q4_K : WithMins<144, 15> {
  static Words quants(Lanes block, size_t g, int step) { return nibbles(block.word(3 + g / 2 * 8 + step), g % 2); }
};

struct Q5_K : WithMins<176, 31> {
  static Words quants(Lanes block, size_t g, int step) {
    return nibbles(block.word(11 + g / 2 * 8 + step), g % 2) | (block.word(3 + step) >> g & each_byte(1)) << 4;
  }
};

struct Q6_K {
  static constexpr int BYTES = 210, INPUTS = 256, GROUP = 16, MAX = 63, HALVES = 1, FIRST_HALF = 208;

  // A file has the low four bits of all inputs, then their high bits, then the scales. Packed, the scales come first,
  // and then three words for each group: three steps in the low six bits, and the fourth in the top two of all three.
  static void rearrange(Words* words) {
    Words file[52];
    std::copy_n(words, 52, file), std::copy_n(file + 48, 4, words);
    for (int g = 0; g < 16; g++) {
      const auto step = [&](int at) {
        const Words top = file[32 + g / 8 * 8 + g % 2 * 4 + at] >> g % 8 / 2 * 2 & each_byte(3);
        return nibbles(file[g / 8 * 16 + g % 4 * 4 + at], g % 8 / 4) | top << 4;
      };
      UNROLLED for (int at = 0; at < 3; at++) words[4 + 3 * g + at] =
          step(at) | (step(3) << (6 - 2 * at) & each_byte(192));
    }
  }

  static void scales(Lanes block, Floats* scale, Floats* min) {
    const Floats unit = block.half(0);
    UNROLLED for (int g = 0; g < 16; g++) {
      scale[g] = __builtin_convertvector(Ints(block.word(g / 4) << (24 - g % 4 * 8)) >> 24, Floats) * unit;
      min[g] = scale[g] * 32;
    }
  }

  static Words quants(Lanes block, size_t g, int step) {
    const auto word = [&](int at) { return block.word(4 + 3 * g + at); };
    if (step < 3) return word(step) & each_byte(63);
    return (word(0) >> 6 & each_byte(3)) | (word(1) >> 4 & each_byte(12)) | (word(2) >> 2 & each_byte(48));
  }
};

template <class Type>
Lanes lanes_of(const uint8_t* blocks) {
  return {blocks, blocks + Type::HALVES * 2 * LANES};
}

using BlockType = std::variant<Q4_0, IQ4_NL, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K>;

inline BlockType block_type(Arg name) {
  const std::pair<const char*, BlockType> types[] = {{"Q4_0", Q4_0{}}, {"IQ4_NL", IQ4_NL{}}, {"Q5_0", Q5_0{}},
                                                     {"Q8_0", Q8_0{}}, {"Q4_K", Q4_K{}},     {"Q5_K", Q5_K{}},
                                                     {"Q6_K", Q6_K{}}};
  for (const auto& [known, type] : types)
    if (name.equals(known)) return type;
  name.refuse(" is no block type");
}
