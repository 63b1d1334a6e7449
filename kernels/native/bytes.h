// Products of bytes, four in each lane.
#pragma once
#include "simd.h"

// What a signed weight needs added. x86 multiplies unsigned weights by signed inputs, and Arm signed by signed.
#ifdef __ARM_FEATURE_DOTPROD
constexpr int BYTE_OFFSET = 0;
#else
constexpr int BYTE_OFFSET = 128;
#endif

constexpr uint32_t each_byte(uint32_t value) { return value * 0x01010101u; }

// Sums of products of weights up to MAX and of inputs from round_to_bytes.
//
// Without an instruction for it, each pair of products is summed in 16 bits. A pair of inputs sums to 128 at most, so
// there is room for 255 / MAX pairs, and small weights stay in 16 bits to the end: the caller adds no more than that.
template <int MAX>
struct Dot {
  using Shorts = i16 __attribute__((vector_size(4 * LANES)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(4 * LANES)));
  Ints total;  // it may start with an offset unless SHORT

#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
  static constexpr bool SHORT = false;
#else
  static constexpr bool SHORT = MAX < 128;
#endif

  static UnsignedShorts pair_products(Ints w, Ints x) {
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
    return UnsignedShorts(_mm256_maddubs_epi16(__m256i(w), __m256i(x)));
#else
    const Shorts low = Shorts(UnsignedShorts(x) << 8) >> 8, high = Shorts(x) >> 8;
    return (UnsignedShorts(w) & 255) * UnsignedShorts(low) + (UnsignedShorts(w) >> 8) * UnsignedShorts(high);
#endif
  }

  static Ints joined(Ints pairs) {
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
    return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
#else
    return (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16);
#endif
  }

  void add(Ints w, Ints x) {
#if defined(__AVX512VNNI__)
    total = Ints(_mm512_dpbusd_epi32(__m512i(total), __m512i(w), __m512i(x)));
#elif defined(__ARM_FEATURE_DOTPROD)
    total = Ints(vdotq_s32(int32x4_t(total), int8x16_t(w), int8x16_t(x)));
#else
    const UnsignedShorts pairs = pair_products(w, x);
    total = in_register(SHORT ? Ints(UnsignedShorts(total) + pairs) : total + joined(Ints(pairs)));
#endif
  }

  Floats sum() const { return __builtin_convertvector(SHORT ? joined(total) : total, Floats); }
};

// 16 bytes, as often as they fit.
inline Words repeated(const int8_t* table) {
  Words all;
  UNROLLED for (int at = 0; at < LANES; at++) all[at] = load<uint32_t>(table + at % 4 * 4);
  return all;
}

// Each byte of `index`, which is below 16, chooses one of a repeated table.
inline Words look_up(Words table, Words index) {
#if defined(__AVX512VNNI__)
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
#elif defined(__AVX2__)
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
#elif defined(__aarch64__)
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(index)));
#else
  using Bytes = uint8_t __attribute__((vector_size(4 * LANES)));
  Bytes found;
  for (int at = 0; at < 4 * LANES; at++) found[at] = Bytes(table)[Bytes(index)[at]];
  return Words(found);
#endif
}

// Rounds SIZE inputs for Dot, and shows them to `use`, a vector at a time. Returns their scale, or NaN if one is not
// finite.
template <int SIZE, class Use>
float round_to_bytes(const float* x, int8_t* bytes, Use use) {
  Floats peaks = splat(1e-30f), faults = {};
  UNROLLED for (int at = 0; at < SIZE; at += 2 * LANES) {
    const Floats a = load(x + at), b = load(x + at + LANES);
    peaks = larger(larger(magnitude(a), magnitude(b)), larger(magnitude(pair_sums(a, b)), peaks));
    faults += a * 0 + b * 0;
  }
  const float peak = largest(peaks), factor = 127 / peak, fault = sum(faults);
  float values[SIZE];
  UNROLLED for (int at = 0; at < SIZE; at += LANES) {
    const Floats whole = fault == 0 ? rounded(load(x + at) * factor) : Floats{};
    store(values + at, whole), use(at, whole);
  }
  for (int at = 0; at < SIZE; at++) bytes[at] = int8_t(i32(values[at]));
  return peak / 127 + fault;
}
