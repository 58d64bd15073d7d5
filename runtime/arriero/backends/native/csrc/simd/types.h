#pragma once

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

// Loops over registers must be unrolled, or their arrays would live in memory.
#define UNROLL _Pragma("GCC unroll 16")

INLINE int32_t four_bytes(const int8_t *from) {
  int32_t word;
  memcpy(&word, from, 4);
  return word;
}
