// Vectors of LANES floats or integers. All that differs between instruction sets is here and in bytes.h.
#pragma once
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>

#include "binding.h"

// A tile of a product is rows x outputs accumulators, and has to fit the registers along with its operands.
#if defined(__AVX512VNNI__)
#include <immintrin.h>
constexpr int LANES = 16, FLOAT_ROWS = 6, FLOAT_OUTPUTS = 4, INT8_ROWS = 10, BLOCK_TILE_ROWS = 8;
#elif defined(__AVX2__)
#include <immintrin.h>
constexpr int LANES = 8, FLOAT_ROWS = 5, FLOAT_OUTPUTS = 2, INT8_ROWS = 5, BLOCK_TILE_ROWS = 4;
#elif defined(__aarch64__)
#include <arm_neon.h>
constexpr int LANES = 4, FLOAT_ROWS = 6, FLOAT_OUTPUTS = 4, INT8_ROWS = 5, BLOCK_TILE_ROWS = 4;
#else
constexpr int LANES = 4, FLOAT_ROWS = 4, FLOAT_OUTPUTS = 3, INT8_ROWS = 3, BLOCK_TILE_ROWS = 2;
#endif

#define UNROLLED _Pragma("GCC unroll 16")

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = i32 __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
using Quad = float __attribute__((vector_size(16)));

constexpr i64 parts_of(i64 size, i64 part) { return (size + part - 1) / part; }
constexpr i64 round_up(i64 size, i64 multiple) { return parts_of(size, multiple) * multiple; }

template <class Vector = Floats>
inline Vector load(const void* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class Vector>
inline void store(void* to, Vector x) {
  std::memcpy(to, &x, sizeof x);
}

inline Floats splat(float x) { return x - Floats{}; }

// Keeps GCC from loading a value again for each use, or from reordering a sum until it runs out of registers.
template <class Vector>
inline Vector in_register(Vector x) {
#ifdef __AVX2__
  asm("" : "+v"(x));
#endif
  return x;
}

// These two touch no more than `count` floats.
inline Floats load_up_to(const float* from, i64 count, float fill = 0) {
  if (count >= LANES) return load(from);
  Floats x = splat(fill);
  std::memcpy(&x, from, count * sizeof(float));
  return x;
}

inline void store_up_to(float* to, i64 count, Floats x) {
  if (count >= LANES) return store(to, x);
  std::memcpy(to, &x, count * sizeof(float));
}

inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }  // b, if either is NaN
inline Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }
inline Floats rounded(Floats x) { return x + 0x1.8p23f - 0x1.8p23f; }

// In each four lanes: lanes first and first + 2 of a, and then those of b.
template <int first, int... lane>
inline Floats alternate(Floats a, Floats b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (lane / 4 * 4 + lane % 2 * 2 + first + lane % 4 / 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, Ints{(lane / 4 * 4 + lane % 2 * 2 + first + lane % 4 / 2 * LANES)...});
#endif
}

// The sums of neighbouring lanes.
inline Floats pair_sums(Floats a, Floats b) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>{};
  return alternate<0>(a, b, lanes) + alternate<1>(a, b, lanes);
}

template <class Combine>
inline Quad fold(Floats x, Combine combine) {
  Quad quads[LANES / 4];
  std::memcpy(quads, &x, sizeof x);
  UNROLLED for (int at = 1; at < LANES / 4; at++) quads[0] = combine(quads[0], quads[at]);
  return quads[0];
}

// The sum of each one's lanes. It adds in the same order in each place, so no row's result depends on its batch.
inline Quad sums(Floats a, Floats b, Floats c, Floats d) {
  return fold(pair_sums(pair_sums(a, b), pair_sums(c, d)), std::plus{});
}

inline float sum(Floats x) {
  const Quad quad = fold(x, std::plus{});
  return (quad[0] + quad[1]) + (quad[2] + quad[3]);
}

inline float largest(Floats x) {
  const Quad quad = fold(x, [](Quad a, Quad b) { return a > b ? a : b; });
  return std::max(std::max(+quad[0], +quad[1]), std::max(+quad[2], +quad[3]));
}

// 2^n times a Taylor series of the rest. Below -80 it is 0, so that no slow denormal number arises. NaN stays NaN.
inline Floats exp(Floats x) {
  const Floats bounded = x > 88 ? splat(88) : x, shifted = bounded * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
  const Floats rest = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = splat(1.f / 720);
  UNROLLED for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * rest + term;
  return x < -80 ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

inline Floats tanh(Floats x) {
  const Floats square = x * x;  // near 0 the closed form would cancel
  const Floats series = x * (1 + square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315))));
  return square < 0.04f ? series : 1 - 2 / (exp(2 * x) + 1);
}

inline Floats widen(const float* from) { return load(from); }

inline Words halves(const void* from) { return __builtin_convertvector(load<Halves>(from), Words); }

inline Floats widen(const bfloat16* from) { return Floats(halves(from) << 16); }

inline Floats widen(const float16* from) {
#if defined(__AVX512VNNI__)
  return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return Floats(vcvt_f32_f16(load<float16x4_t>(from)));
#else  // move the exponent's bias from 15 to 127
  const Words bits = halves(from), size = bits & 0x7FFF;
  const Floats small = __builtin_convertvector(Ints(size), Floats) * 0x1p-24f;
  const Words wide =
      size < 0x400 ? Words(small) : (size << 13) + (size < 0x7C00 ? Words{} + (112u << 23) : Words{} + (224u << 23));
  return Floats(wide | (bits & 0x8000) << 16);
#endif
}

// It touches no more than `count` numbers, and fills up with zeros.
template <class T>
Floats widen_up_to(const T* from, i64 count) {
  if (count >= LANES) return widen(from);
  T part[LANES] = {};
  std::copy_n(from, std::max<i64>(0, count), part);
  return widen(part);
}

// To the nearest float16. What is too large becomes the largest, and NaN stays NaN.
inline Halves narrowed(Floats x) {
  x = x > 65504 ? splat(65504) : x < -65504 ? splat(-65504) : x;
#if defined(__AVX512VNNI__)
  return Halves(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return Halves(vcvt_f16_f32(float32x4_t(x)));
#else  // adding 0.5 leaves a denormal float16's bits at the end of the mantissa
  const Words size = Words(magnitude(x)), small = Words(magnitude(x) + 0.5f) - (126u << 23);
  const Words normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const Words bits = x != x ? Words{} + 0x7E00 : size < 113u << 23 ? small : normal;
  return __builtin_convertvector(bits | (Words(x) >> 16 & 0x8000), Halves);
#endif
}

// With AVX-512, weights that were prefetched into the L1 cache came a quarter slower on Zen 4 than into the L2 cache.
constexpr int PREFETCH_LOCALITY = LANES == 16 ? 2 : 3;
constexpr uintptr_t PREFETCH_LEAD = LANES == 16 ? 4096 : 0;    // more bytes ahead, where few rows use up weights fast
constexpr uintptr_t PREFETCH_DISTANCE = 2048 + PREFETCH_LEAD;  // in weights that are read once, from first to last

// Memory is read ahead at the pace at which it is used up, so that the two overlap at any number of rows.
struct Prefetch {
  uintptr_t next, pace;
};

// It may point past the end of a tensor, which a prefetch ignores. GCC would drop a call that is not inlined.
[[gnu::always_inline]] inline void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, PREFETCH_LOCALITY);
}

// Floats that begin on a cache line, and are not cleared.
class Scratch {
  struct alignas(64) Line {
    float values[16];
  };
  std::unique_ptr<Line[]> lines;

 public:
  explicit Scratch(i64 floats) : lines(new Line[parts_of(floats, 16) + 1]) {}
  float* data() const { return reinterpret_cast<float*>(lines.get()); }
};
