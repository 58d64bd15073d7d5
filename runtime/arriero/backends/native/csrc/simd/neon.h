// 64-bit Arm's NEON with the dot product extension. simd.h describes the functions.
#pragma once

#include <arm_neon.h>

enum { LANES = 4, REGISTERS = 32, SIGNED_BIAS = 0 };

#include "types.h"

INLINE Floats fma_of(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats max_of(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats min_of(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Ints nearest(Floats v) { return vcvtnq_s32_f32(v); }
INLINE float sum_lanes(Floats v) { return vaddvq_f32(v); }
INLINE float max_lanes(Floats v) { return vmaxvq_f32(v); }

INLINE Floats load_halves(const void *from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE void store_halves(void *to, Floats v) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(v)));
}

INLINE void store_group(void *to, const Ints *v) {
  UNROLL for (int n = 0; n < 4; n++) {
    int16x8_t shorts = vcombine_s16(vmovn_s32(v[2 * n]), vmovn_s32(v[2 * n + 1]));
    vst1_s8((int8_t *)to + 8 * n, vmovn_s16(shorts));
  }
}

// Weights of up to 7 bits read the same as signed bytes.
INLINE Ints dot_unsigned(const Words *w, const int8_t *x, int count, int bits) {
  (void)bits;
  int32x4_t sum = vdupq_n_s32(0);
  UNROLL for (int k = 0; k < count; k += 4) {
    int8x16_t inputs = vld1q_s8(x + 4 * k);
    sum = vdotq_laneq_s32(sum, (int8x16_t)w[k], inputs, 0);
    sum = vdotq_laneq_s32(sum, (int8x16_t)w[k + 1], inputs, 1);
    sum = vdotq_laneq_s32(sum, (int8x16_t)w[k + 2], inputs, 2);
    sum = vdotq_laneq_s32(sum, (int8x16_t)w[k + 3], inputs, 3);
  }
  return sum;
}

INLINE Ints dot_signed(const Words *w, const int8_t *x) { return dot_unsigned(w, x, 8, 8); }

// A value is 256 * high + low. Two dot products of bytes are faster than one of int16.
INLINE void store_wide(int8_t *to, const Ints *v) {
  Ints high[GROUP / LANES];
  UNROLL for (int n = 0; n < GROUP / LANES; n++) high[n] = vrshrq_n_s32(v[n], 8);
  store_group(to, high);
  store_group(to + GROUP, v);  // This keeps each low byte.
}

INLINE void widen(const Words *w, Words *wide) { memcpy(wide, w, 8 * sizeof *w); }

INLINE void dot_wide(int tokens, const Words *wide, const int8_t *x, Ints *dots) {
  UNROLL for (int t = 0; t < tokens; t++, x += 2 * GROUP)
    dots[t] = vshlq_n_s32(dot_signed(wide, x), 8) + dot_signed(wide, x + GROUP);
}
