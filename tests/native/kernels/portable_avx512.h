// The AVX-512 intrinsics that the kernels use, for a processor that has only AVX2.
//
// The compiler includes this first. Each is plain C, from its definition in Intel's manual.
#pragma once

#include <immintrin.h>
#include <stdint.h>

typedef union {
  __m512 floats;
  __m512i integers;
  __m256i low;
  __m128i lowest;
  float f32[16];
  int32_t i32[16];
  int16_t i16[32];
  uint16_t u16[32];
  int8_t i8[64];
  uint8_t u8[64];
} Zmm;

// None of these touches the kernels' memory, so the sanitizers would only slow them down.
#define PORTABLE \
  static __attribute__((noinline, unused, optimize("O3"), no_sanitize("address", "undefined")))
#define F(v) ((Zmm){.floats = v})
#define I(v) ((Zmm){.integers = v})
// Sets each element `n` of the result's `field` to `value`, which may use `a`, `b` and `c`.
#define LANEWISE(result, field, count, value, ...)      \
  {                                                     \
    Zmm r = {0}, in[3] = {__VA_ARGS__};                 \
    const Zmm *a = &in[0], *b = &in[1], *c = &in[2];    \
    (void)a, (void)b, (void)c;                          \
    for (int n = 0; n < count; n++) r.field[n] = value; \
    return r.result;                                    \
  }
#define FLOATS(value, ...) LANEWISE(floats, f32, 16, value, __VA_ARGS__)
#define INTEGERS(field, value, ...) \
  LANEWISE(integers, field, (int)(64 / sizeof r.field[0]), value, __VA_ARGS__)
#define SATURATED(x) ((x) > INT16_MAX ? INT16_MAX : (x) < INT16_MIN ? INT16_MIN : (x))
#define BYTE_PAIR(u, s, n) (u->u8[n] * s->i8[n] + u->u8[n + 1] * s->i8[n + 1])
#define SHORT_PAIR(x, y, n) (x->i16[n] * y->i16[n] + x->i16[n + 1] * y->i16[n + 1])

PORTABLE __m512 portable_fmadd_ps(__m512 x, __m512 y, __m512 z)
    FLOATS(__builtin_fmaf(a->f32[n], b->f32[n], c->f32[n]), F(x), F(y), F(z))
PORTABLE __m512 portable_max_ps(__m512 x, __m512 y)
    FLOATS(a->f32[n] > b->f32[n] ? a->f32[n] : b->f32[n], F(x), F(y))
PORTABLE __m512 portable_min_ps(__m512 x, __m512 y)
    FLOATS(a->f32[n] < b->f32[n] ? a->f32[n] : b->f32[n], F(x), F(y))
PORTABLE __m512 portable_cvtph_ps(__m256i x) FLOATS(_cvtsh_ss(a->u16[n]), {.low = x})
PORTABLE __m256i portable_cvtps_ph(__m512 x)
    LANEWISE(low, u16, 16, _cvtss_sh(a->f32[n], _MM_FROUND_TO_NEAREST_INT), F(x))
PORTABLE __m512i portable_cvtps_epi32(__m512 x)
    INTEGERS(i32, _mm_cvtss_si32(_mm_set_ss(a->f32[n])), F(x))
PORTABLE __m128i portable_cvtepi32_epi8(__m512i x) LANEWISE(lowest, i8, 16, a->i32[n], I(x))
PORTABLE __m512i portable_set1_epi32(int32_t x) INTEGERS(i32, x, {0})
PORTABLE __m512i portable_set1_epi16(int16_t x) INTEGERS(i16, x, {0})
PORTABLE __m512i portable_abs_epi8(__m512i x)
    INTEGERS(u8, a->i8[n] < 0 ? -a->i8[n] : a->i8[n], I(x))
PORTABLE __m512i portable_add_epi16(__m512i x, __m512i y)
    INTEGERS(u16, a->u16[n] + b->u16[n], I(x), I(y))
PORTABLE __m512i portable_maddubs_epi16(__m512i x, __m512i y)
    INTEGERS(i16, SATURATED(BYTE_PAIR(a, b, 2 * n)), I(x), I(y))
PORTABLE __m512i portable_madd_epi16(__m512i x, __m512i y)
    INTEGERS(i32, SHORT_PAIR(a, b, 2 * n), I(x), I(y))
PORTABLE __m512i portable_dpbusd_epi32(__m512i x, __m512i y, __m512i z)
    INTEGERS(i32, a->i32[n] + BYTE_PAIR(b, c, 4 * n) + BYTE_PAIR(b, c, 4 * n + 2), I(x), I(y), I(z))
PORTABLE __m512i portable_dpwssd_epi32(__m512i x, __m512i y, __m512i z)
    INTEGERS(i32, a->i32[n] + SHORT_PAIR(b, c, 2 * n), I(x), I(y), I(z))
PORTABLE __m512i portable_mask_sub_epi8(__m512i x, __mmask64 mask, __m512i y, __m512i z)
    INTEGERS(u8, mask >> n & 1 ? b->u8[n] - c->u8[n] : a->u8[n], I(x), I(y), I(z))

PORTABLE __mmask64 portable_movepi8_mask(__m512i x) {
  Zmm a = I(x);
  __mmask64 mask = 0;
  for (int n = 0; n < 64; n++) mask |= (__mmask64)(a.i8[n] < 0) << n;
  return mask;
}

PORTABLE float portable_reduce(__m512 x, int adds) {
  Zmm a = F(x);
  for (int half = 8; half; half /= 2) {
    for (float *low = a.f32; low < a.f32 + half; low++)
      *low = adds ? *low + low[half] : *low > low[half] ? *low : low[half];
  }
  return a.f32[0];
}

#undef F
#undef I
#undef FLOATS
#undef INTEGERS
#undef _mm512_cvtps_ph

#define _mm512_abs_epi8 portable_abs_epi8
#define _mm512_add_epi16 portable_add_epi16
#define _mm512_cvtepi32_epi8 portable_cvtepi32_epi8
#define _mm512_cvtph_ps portable_cvtph_ps
#define _mm512_cvtps_epi32 portable_cvtps_epi32
#define _mm512_cvtps_ph(x, to_nearest) portable_cvtps_ph(x)
#define _mm512_dpbusd_epi32 portable_dpbusd_epi32
#define _mm512_dpwssd_epi32 portable_dpwssd_epi32
#define _mm512_fmadd_ps portable_fmadd_ps
#define _mm512_madd_epi16 portable_madd_epi16
#define _mm512_maddubs_epi16 portable_maddubs_epi16
#define _mm512_mask_sub_epi8 portable_mask_sub_epi8
#define _mm512_max_ps portable_max_ps
#define _mm512_min_ps portable_min_ps
#define _mm512_movepi8_mask portable_movepi8_mask
#define _mm512_reduce_add_ps(x) portable_reduce(x, 1)
#define _mm512_reduce_max_ps(x) portable_reduce(x, 0)
#define _mm512_set1_epi16 portable_set1_epi16
#define _mm512_set1_epi32 portable_set1_epi32
#define _mm512_setzero_si512() portable_set1_epi32(0)
