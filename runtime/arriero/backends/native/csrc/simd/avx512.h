// AVX-512 F, BW, DQ and VL, and VNNI if SIMD_VNNI is defined. simd.h describes the functions.
#pragma once

#include <immintrin.h>

enum { LANES = 16, REGISTERS = 32 };

#include "types.h"

INLINE Floats fma_of(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats max_of(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats min_of(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Ints nearest(Floats v) { return (Ints)_mm512_cvtps_epi32(v); }
INLINE float sum_lanes(Floats v) { return _mm512_reduce_add_ps(v); }
INLINE float max_lanes(Floats v) { return _mm512_reduce_max_ps(v); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE void store_halves(void *to, Floats v) {
  _mm256_storeu_si256(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_group(void *to, const Ints *v) {
  _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)v[0]));
  _mm_storeu_si128((__m128i *)to + 1, _mm512_cvtepi32_epi8((__m512i)v[1]));
}

#ifdef SIMD_VNNI

enum { SIGNED_BIAS = 128 };

INLINE Ints dot_unsigned(const Words *w, const int8_t *x, int count, int bits) {
  (void)bits;
  __m512i sum = _mm512_setzero_si512();
  UNROLL for (int k = 0; k < count; k++)
    sum = _mm512_dpbusd_epi32(sum, (__m512i)w[k], _mm512_set1_epi32(four_bytes(x + 4 * k)));
  return (Ints)sum;
}

INLINE Ints dot_signed(const Words *w, const int8_t *x) {
  Words biased[8];
  UNROLL for (int k = 0; k < 8; k++) biased[k] = w[k] ^ 0x80808080;
  return dot_unsigned(biased, x, 8, 8);
}

INLINE Ints add_pairs(Ints sum, Words w, int32_t pair) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)w, _mm512_set1_epi32(pair));
}

#else

enum { SIGNED_BIAS = 0 };

INLINE Ints dot_unsigned(const Words *w, const int8_t *x, int count, int bits) {
  const int run = 128 >> bits;  // Pairs of products whose sum fits in an int16.
  Ints sum = {0};
  UNROLL for (int first = 0; first < count; first += run) {
    __m512i pairs = _mm512_setzero_si512();
    UNROLL for (int k = first; k < first + run; k++) {
      __m512i inputs = _mm512_set1_epi32(four_bytes(x + 4 * k));
      pairs = _mm512_add_epi16(pairs, _mm512_maddubs_epi16((__m512i)w[k], inputs));
    }
    sum += (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
  }
  return sum;
}

// The multiplier wants one unsigned side, so the weights' signs move to the inputs.
INLINE Ints dot_signed(const Words *w, const int8_t *x) {
  Ints sum = {0};
  UNROLL for (int k = 0; k < 8; k++) {
    __m512i inputs = _mm512_set1_epi32(four_bytes(x + 4 * k));
    __mmask64 negative = _mm512_movepi8_mask((__m512i)w[k]);
    inputs = _mm512_mask_sub_epi8(inputs, negative, _mm512_setzero_si512(), inputs);
    __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)w[k]), inputs);
    sum += (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
  }
  return sum;
}

INLINE Ints add_pairs(Ints sum, Words w, int32_t pair) {
  return sum + (Ints)_mm512_madd_epi16((__m512i)w, _mm512_set1_epi32(pair));
}

#endif

#include "pairs.h"
