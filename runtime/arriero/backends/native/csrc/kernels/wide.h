// Multiplies Q8_0 weights by inputs of 16 bits, which have one scale for each token.
//
// An encoder's activations have a few very large columns. In 8 bits, the columns beside those lose
// so much that a short text's embedding moves three times as far as the weights' rounding moves it.
#pragma once

#include "blocks.h"
#include "rows.h"

enum { WIDE_LARGEST = 127 * 256, WIDE_BLOCK_TOKENS = 8 };

// One token's GROUP columns, in the order of `store_wide`.
typedef struct {
  int8_t bytes[2 * GROUP];
} WideGroup;

INLINE Floats weighted(const float *input, Norm norm, int column) {
  return norm.weight ? load(input + column) * load(norm.weight + column) : load(input + column);
}

// Writes the token's groups `stride` apart, and returns their scale.
static float quantize_wide(WideGroup *to, int stride, const float *input, int width, Norm norm) {
  Floats largest = {0}, broken = {0};
  for (int n = 0; n < width; n += LANES) {
    Floats x = weighted(input, norm, n);
    largest = max_of(largest, abs_of(x));
    broken += x * 0;  // NaN after a NaN or an infinity, so that a broken model fails.
  }
  float scale = max_lanes(largest) * (1.0f / WIDE_LARGEST);
  float inverse = scale > 1e-30f ? 1 / scale : 0;
  for (int first = 0; first < width; first += GROUP, to += stride) {
    Ints quants[GROUP / LANES];
    UNROLL for (int n = 0; n < GROUP / LANES; n++)
      quants[n] = nearest(weighted(input, norm, first + n * LANES) * inverse);
    store_wide(to->bytes, quants);
  }
  if (norm.weight) scale *= inverse_rms(input, width, norm.epsilon);
  return scale + sum_lanes(broken);
}

// Takes tokens from `first` in whole blocks. Returns the next token.
INLINE int add_wide_blocks(int block, const Words *wide, Floats scale, const WideGroup *x,
                           int first, int end, Floats *sums) {
  for (; first + block <= end; first += block) {
    Ints dots[WIDE_BLOCK_TOKENS];
    dot_wide(block, wide, (const int8_t *)(x + first), dots);
    UNROLL for (int t = 0; t < block; t++)
      sums[first + t] = fma_of(to_floats(dots[t]), scale, sums[first + t]);
  }
  return first;
}

// Adds one group of a panel's products, less the tokens' scales, to `sums`.
INLINE void add_wide_group(const uint8_t *block, const WideGroup *x, int tokens, Floats *sums) {
  Group weights = decode_group(Q8_0, block, 0);
  Words wide[16];
  widen(weights.quants, wide);
  int t = add_wide_blocks(WIDE_BLOCK_TOKENS, wide, weights.scale[0], x, 0, tokens, sums);
  t = add_wide_blocks(4, wide, weights.scale[0], x, t, tokens, sums);
  add_wide_blocks(1, wide, weights.scale[0], x, t, tokens, sums);
}
