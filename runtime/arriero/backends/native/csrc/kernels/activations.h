// Prepares a matrix product's input: normalizes it, quantizes it, and puts it in the order of use.
#pragma once

#include "wide.h"

// One token's GROUP columns, for quantized weights. A value is scale * quant.
typedef struct {
  int8_t quants[GROUP];
  float scale;
  float sum, half_sums[2];  // Of the quants. The weights' offsets are multiplied by these.
} QuantizedGroup;

// The same for float weights.
typedef struct {
  float values[GROUP];
} FloatGroup;

// Tokens are split into tiles, and a tile is [group, token]. An array is null if nothing needs it.
typedef struct {
  QuantizedGroup *quantized;
  FloatGroup *floats;
  WideGroup *wide;
  float *wide_scales;  // [token]
  int groups, tokens, tile_tokens;
} Activations;

enum { GROUP_VECTORS = GROUP / LANES };

INLINE void quantize_group(const Floats *x, QuantizedGroup *group) {
  Floats largest = abs_of(x[0]), halves[2] = {{0}, {0}};
  UNROLL for (int n = 1; n < GROUP_VECTORS; n++) largest = max_of(largest, abs_of(x[n]));
  float scale = max_lanes(largest) * (1.0f / 127), inverse = scale > 1e-30f ? 1 / scale : 0;
  Ints quants[GROUP_VECTORS];
  UNROLL for (int n = 0; n < GROUP_VECTORS; n++) {
    quants[n] = nearest(x[n] * inverse);
    // Adding 0 * x carries a NaN or an infinity into the sums.
    halves[2 * n / GROUP_VECTORS] += fma_of(x[n], (Floats){0}, to_floats(quants[n]));
  }
  store_group(group->quants, quants);
  float first = sum_lanes(halves[0]), second = sum_lanes(halves[1]);
  group->half_sums[0] = first;
  group->half_sums[1] = second;
  group->sum = first + second;
  group->scale = scale + 0 * group->sum;  // A broken model must fail, and not answer at random.
}

static void prepare_row(const Activations *to, int row, const float *input, int width, Norm norm) {
  int tile_first = row - row % to->tile_tokens;
  int tile_tokens = MIN(to->tile_tokens, to->tokens - tile_first);
  size_t at = (size_t)tile_first * to->groups + (row - tile_first);
  if (to->wide)
    to->wide_scales[row] = quantize_wide(to->wide + at, tile_tokens, input, width, norm);
  if (!to->floats && !to->quantized) return;
  float scale = norm.weight ? inverse_rms(input, width, norm.epsilon) : 1;
  for (int g = 0; g < to->groups; g++, at += tile_tokens) {
    Floats x[GROUP_VECTORS];
    UNROLL for (int n = 0; n < GROUP_VECTORS; n++) {
      x[n] = load(input + g * GROUP + n * LANES);
      if (norm.weight) x[n] = x[n] * scale * load(norm.weight + g * GROUP + n * LANES);
      if (to->floats) store(to->floats[at].values + n * LANES, x[n]);
    }
    if (to->quantized) quantize_group(x, &to->quantized[at]);
  }
}
