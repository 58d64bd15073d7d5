// Decodes a panel's packed blocks into registers. Each lane is one row of the matrix.
#pragma once

#include "../formats.h"
#include "../simd/simd.h"

// GROUP quantized columns. A weight is scale * quant + offset.
typedef struct {
  Words quants[8];  // Byte i of quants[k] is column 4k + i. Signed in Q8_0.
  // For the first 16 columns and for the rest, which differ only in Q6_K.
  Floats scale[2], offset[2];
} Group;

INLINE int bits_of(WeightType type) {
  return type == Q8_0 ? 8 : type == Q6_K ? 6 : type == Q5_0 || type == Q5_1 || type == Q5_K ? 5 : 4;
}

INLINE Words word_at(const uint8_t *block, int n) {
  Words v;
  memcpy(&v, block + 4 * LANES * n, sizeof v);
  return v;
}

INLINE Floats half_at(WeightType type, const uint8_t *block, int n) {
  return load_halves(block + LANES * (4 * format_of(type).words + 2 * n));
}

// In each byte, the `count` bits that start at bit `from`, moved to start at bit `to`.
INLINE Words bit_field(Words v, int from, int count, int to) {
  uint32_t mask = ((1u << count) - 1) * 0x01010101 << to;
  return (from > to ? v >> (from - to) : v << (to - from)) & mask;
}

INLINE Floats unsigned_byte(Words v, int n) { return to_floats((Ints)(v >> 8 * n & 0xff)); }
INLINE Floats signed_byte(Words v, int n) { return to_floats((Ints)(v << (24 - 8 * n)) >> 24); }

// Q4_0, Q4_1, Q5_0 and Q5_1: the fifth bits if any, then columns n and n + 16 in each byte.
INLINE void decode_small_block(WeightType type, const uint8_t *block, Group *group) {
  int fifth = bits_of(type) == 5;
  UNROLL for (int k = 0; k < 8; k++) {
    group->quants[k] = bit_field(word_at(block, fifth + k % 4), k / 4 * 4, 4, 0);
    if (fifth) group->quants[k] |= bit_field(word_at(block, 0), k, 1, 4);
  }
  group->scale[0] = half_at(type, block, 0);
  if (type == Q4_1 || type == Q5_1) group->offset[0] = half_at(type, block, 1);
  else group->offset[0] = group->scale[0] * (fifth ? -16.f : -8.f);
}

// One of the eight 6-bit scales (`which` 0) or minimums (1) in the first three words.
INLINE Floats six_bit_factor(const uint8_t *block, int which, int g) {
  Words own = word_at(block, which);
  Words last_four = bit_field(word_at(block, 2), 4 * which, 4, 0) | bit_field(own, 6, 2, 4);
  return unsigned_byte(g < 4 ? bit_field(own, 0, 6, 0) : last_four, g % 4);
}

// Q4_K and Q5_K: the factors, the fifth bits if any, then two groups in each run of 32 bytes.
INLINE void decode_k_block(WeightType type, const uint8_t *block, int g, Group *group) {
  int nibbles = (type == Q5_K ? 11 : 3) + g / 2 * 8;
  UNROLL for (int k = 0; k < 8; k++) {
    group->quants[k] = bit_field(word_at(block, nibbles + k), g % 2 * 4, 4, 0);
    if (type == Q5_K) group->quants[k] |= bit_field(word_at(block, 3 + k), g, 1, 4);
  }
  group->scale[0] = half_at(type, block, 0) * six_bit_factor(block, 0, g);
  group->offset[0] = -half_at(type, block, 1) * six_bit_factor(block, 1, g);
}

// Q6_K: 32 words of low nibbles, 16 of high pairs, and 4 of signed scales.
INLINE void decode_q6_k_block(const uint8_t *block, int g, Group *group) {
  UNROLL for (int k = 0; k < 8; k++) {
    Words low = bit_field(word_at(block, g / 4 * 16 + g % 2 * 8 + k), g % 4 / 2 * 4, 4, 0);
    group->quants[k] = low | bit_field(word_at(block, 32 + g / 4 * 8 + k), g % 4 * 2, 2, 4);
  }
  UNROLL for (int half = 0; half < 2; half++) {
    Floats factor = signed_byte(word_at(block, 48 + g / 2), g % 2 * 2 + half);
    group->scale[half] = half_at(Q6_K, block, 0) * factor;
    group->offset[half] = group->scale[half] * -32.f;
  }
}

// Group `g` of a block.
INLINE Group decode_group(WeightType type, const uint8_t *block, int g) {
  Group group;
  if (type == Q8_0) {
    UNROLL for (int k = 0; k < 8; k++) group.quants[k] = word_at(block, k);
    group.scale[0] = half_at(type, block, 0);
    group.offset[0] = (Floats){0};
  } else if (type == Q6_K) {
    decode_q6_k_block(block, g, &group);
    return group;
  } else if (type == Q4_K || type == Q5_K) {
    decode_k_block(type, block, g, &group);
  } else {
    decode_small_block(type, block, &group);
  }
  group.scale[1] = group.scale[0];
  group.offset[1] = group.offset[0];
  return group;
}

// One column of a block of floats.
INLINE Floats decode_column(WeightType type, const uint8_t *block, int column) {
  if (type == F16) return half_at(type, block, column);
  if (type == F32) return (Floats)word_at(block, column);
  Words pair = word_at(block, column / 2);
  return (Floats)(column % 2 ? pair & 0xffff0000 : pair << 16);
}
