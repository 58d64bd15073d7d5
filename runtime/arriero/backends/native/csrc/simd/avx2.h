// AVX2 with FMA and F16C. simd.h describes the functions.
#pragma once

#include <immintrin.h>

enum { LANES = 8, REGISTERS = 16, SIGNED_BIAS = 0 };

#include "types.h"

INLINE Floats fma_of(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max_of(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats min_of(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Ints nearest(Floats v) { return (Ints)_mm256_cvtps_epi32(v); }

INLINE float sum_lanes(Floats v) {
  __m128 x = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  x = _mm_add_ps(x, _mm_movehl_ps(x, x));
  return _mm_cvtss_f32(_mm_add_ss(x, _mm_movehdup_ps(x)));
}

INLINE float max_lanes(Floats v) {
  __m128 x = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  x = _mm_max_ps(x, _mm_movehl_ps(x, x));
  return _mm_cvtss_f32(_mm_max_ss(x, _mm_movehdup_ps(x)));
}

INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE void store_halves(void *to, Floats v) {
  _mm_storeu_si128(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_group(void *to, const Ints *v) {
  __m256i low = _mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]);
  __m256i high = _mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]);
  __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);  // Packing works within each half.
  _mm256_storeu_si256(to, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
}

INLINE Ints dot_unsigned(const Words *w, const int8_t *x, int count, int bits) {
  const int run = 128 >> bits;  // Pairs of products whose sum fits in an int16.
  Ints sum = {0};
  UNROLL for (int first = 0; first < count; first += run) {
    __m256i pairs = _mm256_setzero_si256();
    UNROLL for (int k = first; k < first + run; k++) {
      __m256i inputs = _mm256_set1_epi32(four_bytes(x + 4 * k));
      pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16((__m256i)w[k], inputs));
    }
    sum += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  }
  return sum;
}

// The multiplier wants one unsigned side, so the weights' signs move to the inputs.
INLINE Ints dot_signed(const Words *w, const int8_t *x) {
  Ints sum = {0};
  UNROLL for (int k = 0; k < 8; k++) {
    __m256i inputs = _mm256_sign_epi8(_mm256_set1_epi32(four_bytes(x + 4 * k)), (__m256i)w[k]);
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w[k]), inputs);
    sum += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  }
  return sum;
}

INLINE Ints add_pairs(Ints sum, Words w, int32_t pair) {
  return sum + (Ints)_mm256_madd_epi16((__m256i)w, _mm256_set1_epi32(pair));
}

#include "pairs.h"
