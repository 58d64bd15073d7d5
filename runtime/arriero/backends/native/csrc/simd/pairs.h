// The wide products on x86, which multiplies pairs of int16. The port has defined `add_pairs`.
#pragma once

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

// Each four columns are in the order 0, 2, 1, 3, as `widen` pairs the weights.
INLINE void store_wide(int8_t *to, const Ints *v) {
  __m256i eights[GROUP / 8];
  memcpy(eights, v, sizeof eights);
  UNROLL for (int n = 0; n < 2; n++) {
    __m256i x = _mm256_packs_epi32(eights[2 * n], eights[2 * n + 1]);
    x = _mm256_permute4x64_epi64(x, 0xd8);  // Packing works within each half.
    x = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(x, 0xd8), 0xd8);
    _mm256_storeu_si256((__m256i *)to + n, x);
  }
}

INLINE void widen(const Words *w, Words *wide) {
  UNROLL for (int k = 0; k < 8; k++) {
    wide[2 * k] = (Words)((Shorts)(w[k] << 8) >> 8);
    wide[2 * k + 1] = (Words)((Shorts)w[k] >> 8);
  }
}

INLINE void dot_wide(int tokens, const Words *wide, const int8_t *x, Ints *dots) {
  UNROLL for (int t = 0; t < tokens; t++)
    dots[t] = add_pairs((Ints){0}, wide[0], four_bytes(x + 2 * GROUP * t));
  // Unrolled, this loop was a quarter slower.
  _Pragma("GCC unroll 1") for (int k = 1; k < 16; k++)
    UNROLL for (int t = 0; t < tokens; t++)
      dots[t] = add_pairs(dots[t], wide[k], four_bytes(x + 2 * GROUP * t + 4 * k));
}
