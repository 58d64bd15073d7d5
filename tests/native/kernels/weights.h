// Random GGUF matrices, with the values that the format gives them.
#pragma once

#include "harness.h"

typedef struct {
  const char *name;
  WeightType type;
  int weights, bytes;  // Of a block.
} Layout;

enum { LAYOUT_COUNT = 11 };
extern const Layout LAYOUTS[LAYOUT_COUNT];

// Every byte of the quants is random, or is this one.
enum { RANDOM_BYTES = -1 };

typedef struct {
  double value;
  double size;  // |scale * quant| + |offset|, to which rounding errors are proportional.
} Weight;

typedef struct {
  Matrix matrix;
  const Weight *weights;  // [rows, columns]
  bool is_quantized;
} Weights;

Weights random_weights(const Layout *layout, int rows, int columns, int fill);

// gguf.c: weight `n` of a block.
Weight decode_weight(WeightType type, const uint8_t *block, int n);
