// Multiplies one panel of weights by one tile of tokens.
//
// A group of weights is decoded into registers once, and then serves every token. So one loop is
// both the matrix-vector and the matrix-matrix kernel, and a token's result does not depend on the
// other tokens in its step.
#pragma once

#include "activations.h"
#include "blocks.h"

enum { PREFETCH_BYTES = 4096 };  // At half this distance, one stream was a tenth slower.
enum { MAX_TILE_TOKENS = 64 };

// One panel's outputs for each token of a tile.
typedef Floats TileSums[MAX_TILE_TOKENS];

// Asks for the weights that lie a fixed distance ahead of these `bytes`.
INLINE void prefetch_weights(const uint8_t *at, int bytes) {
  UNROLL for (int line = 0; line < bytes; line += 64)
    __builtin_prefetch((const void *)((uintptr_t)at + PREFETCH_BYTES + line));
}

// The product of a group of weights with a group of inputs, less the inputs' scale.
INLINE Floats group_product(WeightType type, const Group *w, const QuantizedGroup *x) {
  if (type == Q8_0) {
    Floats dot = to_floats(dot_signed(w->quants, x->quants));
    if (SIGNED_BIAS != 0) dot = fma_of(broadcast(x->sum), broadcast(-SIGNED_BIAS), dot);
    return dot * w->scale[0];
  }
  if (type != Q6_K) {
    Floats dot = to_floats(dot_unsigned(w->quants, x->quants, 8, bits_of(type)));
    return fma_of(dot, w->scale[0], w->offset[0] * x->sum);
  }
  Floats product = fma_of(w->offset[0], broadcast(x->half_sums[0]), w->offset[1] * x->half_sums[1]);
  UNROLL for (int half = 0; half < 2; half++) {
    Ints dot = dot_unsigned(w->quants + 4 * half, x->quants + 16 * half, 4, 6);
    product = fma_of(to_floats(dot), w->scale[half], product);
  }
  return product;
}

INLINE void multiply_quantized(WeightType type, const uint8_t *restrict block, int groups,
                               const QuantizedGroup *restrict x, int tokens,
                               Floats *restrict sums) {
  const int block_groups = format_of(type).weights / GROUP, bytes = block_bytes(type) * LANES;
  for (int first = 0; first < groups; first += block_groups, block += bytes) {
    UNROLL for (int g = 0; g < block_groups; g++) {
      prefetch_weights(block + g * (bytes / block_groups), bytes / block_groups);
      Group weights = decode_group(type, block, g);
      Floats *sum = sums;
      do {
        *sum = fma_of(group_product(type, &weights, x), broadcast(x->scale), *sum);
      } while (x++, ++sum != sums + tokens);
    }
  }
}

INLINE void multiply_floats(WeightType type, const uint8_t *restrict block, int groups,
                            const FloatGroup *restrict x, int tokens, Floats *restrict sums) {
  enum { COLUMNS = REGISTERS / 2 };
  const int bytes = block_bytes(type) * LANES, part_bytes = bytes * COLUMNS / GROUP;
  for (int g = 0; g < groups; g++, block += bytes, x += tokens) {
    UNROLL for (int first = 0; first < GROUP; first += COLUMNS) {
      prefetch_weights(block + first / COLUMNS * part_bytes, part_bytes);
      Floats weights[COLUMNS];
      UNROLL for (int n = 0; n < COLUMNS; n++) weights[n] = decode_column(type, block, first + n);
      for (int t = 0; t < tokens; t++) {
        const float *inputs = x[t].values + first;
        Floats even = weights[0] * inputs[0], odd = weights[1] * inputs[1];
        UNROLL for (int n = 2; n < COLUMNS; n += 2) {
          even = fma_of(weights[n], broadcast(inputs[n]), even);
          odd = fma_of(weights[n + 1], broadcast(inputs[n + 1]), odd);
        }
        sums[t] += even + odd;
      }
    }
  }
}

static void multiply_wide(const uint8_t *block, int groups, const WideGroup *x, const float *scales,
                          Floats bias, int tokens, Floats *restrict sums) {
  const int bytes = block_bytes(Q8_0) * LANES;
  for (int t = 0; t < tokens; t++) sums[t] = (Floats){0};
  for (int g = 0; g < groups; g++, block += bytes, x += tokens) {
    prefetch_weights(block, bytes);
    add_wide_group(block, x, tokens, sums);
  }
  for (int t = 0; t < tokens; t++) sums[t] = fma_of(sums[t], broadcast(scales[t]), bias);
}

// Sets sums[t] to the panel's outputs for token first + t. The tokens are one whole tile.
static void multiply_panel(const Matrix *matrix, int panel, const Activations *x, int first,
                           int tokens, Floats *sums) {
  const uint8_t *weights = matrix->data + panel * panel_bytes(matrix->type, matrix->columns, LANES);
  Floats bias = matrix->bias ? load(matrix->bias + panel * LANES) : (Floats){0};
  size_t tile = (size_t)first * x->groups;
  if (x->wide && matrix->type == Q8_0) {
    multiply_wide(weights, x->groups, x->wide + tile, x->wide_scales + first, bias, tokens, sums);
    return;
  }
  for (int t = 0; t < tokens; t++) sums[t] = bias;
  // Each case makes the type a constant, and so gets a loop of its own.
#define FLOAT(type) \
  case type: multiply_floats(type, weights, x->groups, x->floats + tile, tokens, sums); break
#define QUANTIZED(type) \
  case type: multiply_quantized(type, weights, x->groups, x->quantized + tile, tokens, sums); break
  switch ((WeightType)matrix->type) {
    FLOAT(F32); FLOAT(F16); FLOAT(BF16);
    QUANTIZED(Q8_0); QUANTIZED(Q4_0); QUANTIZED(Q4_1); QUANTIZED(Q5_0); QUANTIZED(Q5_1);
    QUANTIZED(Q4_K); QUANTIZED(Q5_K); QUANTIZED(Q6_K);
  }
}
