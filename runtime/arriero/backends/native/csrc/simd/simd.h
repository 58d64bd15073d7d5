// Vectors of LANES values. The kernels use the compiler's operators on them, and these functions.
//
// A port defines LANES and REGISTERS, includes types.h, and implements:
//   fma_of(a, b, c)               a * b + c, rounded once
//   max_of(a, b), min_of(a, b)    b if either is NaN, or else NaN
//   nearest(v)                    Ints, with ties to even
//   sum_lanes(v), max_lanes(v)
//   load_halves(p), store_halves(p, v)    to and from float16
//   store_group(p, v)             GROUP integers from -127 to 127, as bytes
//   dot_unsigned(w, x, count, bits), dot_signed(w, x)
//       In each lane, the sum over k of w[k]'s four bytes times x[4k] to x[4k + 3]. The weights
//       have `bits` bits, or are int8. dot_signed takes 8 words, and adds SIGNED_BIAS to each.
//   store_wide(p, v)              GROUP integers up to 127 * 256 in size, as 64 bytes in any order
//   widen(w, wide)                8 words of int8 weights, as up to 16 words for dot_wide
//   dot_wide(tokens, wide, x, dots)       dots[t] is their product with the 64 bytes at x[64t]
#pragma once

#include <math.h>
#include <string.h>

#include "../runtime.h"

#if defined(SIMD_AVX512)
#include "avx512.h"
#elif defined(SIMD_AVX2)
#include "avx2.h"
#elif defined(SIMD_NEON)
#include "neon.h"
#endif

INLINE Floats load(const float *from) {
  Floats v;
  memcpy(&v, from, sizeof v);
  return v;
}

INLINE void store(float *to, Floats v) { memcpy(to, &v, sizeof v); }
INLINE Floats broadcast(float x) { return x - (Floats){0}; }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Floats abs_of(Floats v) { return (Floats)((Words)v & 0x7fffffff); }

// `mask` is the result of a comparison.
INLINE Floats where(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

INLINE Ints lane_numbers(void) {
  static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints v;
  memcpy(&v, numbers, sizeof v);
  return v;
}

// e^x to 3e-7 of its value. It is 0 under e^-60, as subnormal products are slow. NaN stays NaN.
INLINE Floats exp_of(Floats x) {
  const Floats rounder = broadcast(0x1.8p23f + 127);  // Leaves the exponent's bits at the bottom.
  Ints is_zero = x < -60.0f;
  x = min_of(broadcast(88.0f), x);
  Floats shifted = fma_of(x, broadcast(1.44269504f), rounder), n = shifted - rounder;
  Floats r = fma_of(n, broadcast(2.12194440e-4f), fma_of(n, broadcast(-0.693359375f), x));
  Floats series = broadcast(1.0f / 720);
  series = fma_of(series, r, broadcast(1.0f / 120));
  series = fma_of(series, r, broadcast(1.0f / 24));
  series = fma_of(series, r, broadcast(1.0f / 6));
  series = fma_of(series, r, broadcast(0.5f));
  series = fma_of(series, r, broadcast(1.0f));
  series = fma_of(series, r, broadcast(1.0f));
  return where(is_zero, (Floats){0}, series * (Floats)((Words)shifted << 23));
}
