// The layout of packed weights.
//
// A matrix is cut into panels of one row for each vector lane. A panel holds its rows' GGUF blocks
// transposed: first word 0 of each row's block, then word 1 of each, and so on, and then likewise
// the 16-bit fields. So one load gives each lane four bytes of its own row, no kernel needs a
// horizontal sum, and a packed matrix is as large as it was in the file.
#pragma once

#include "runtime.h"

// One row's block in a GGUF file. For the float types, a block is any GROUP values.
typedef struct {
  int weights;
  int halves;  // 16-bit fields: the scales, or F16 weights.
  int words;   // 32-bit fields.
  bool halves_last;
} Format;

INLINE Format format_of(WeightType type) {
  switch (type) {
    case F32: return (Format){32, 0, 32, false};
    case F16: return (Format){32, 32, 0, false};
    case BF16: return (Format){32, 0, 16, false};
    case Q8_0: return (Format){32, 1, 8, false};
    case Q4_0: return (Format){32, 1, 4, false};
    case Q4_1: return (Format){32, 2, 4, false};
    case Q5_0: return (Format){32, 1, 5, false};
    case Q5_1: return (Format){32, 2, 5, false};
    case Q4_K: return (Format){256, 2, 35, false};
    case Q5_K: return (Format){256, 2, 43, false};
    case Q6_K: return (Format){256, 1, 52, true};
  }
  return (Format){0};
}

INLINE bool is_float(WeightType type) { return type == F32 || type == F16 || type == BF16; }

INLINE int block_bytes(WeightType type) {
  return 2 * format_of(type).halves + 4 * format_of(type).words;
}

INLINE size_t panel_bytes(WeightType type, int columns, int lanes) {
  return divide_up(columns, format_of(type).weights) * block_bytes(type) * lanes;
}
