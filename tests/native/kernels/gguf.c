// The reference for GGUF's blocks, one weight at a time. It shares no code with the library.
#include "weights.h"

const Layout LAYOUTS[LAYOUT_COUNT] = {
    {"F32", F32, 1, 4},       {"F16", F16, 1, 2},       {"BF16", BF16, 1, 2},
    {"Q8_0", Q8_0, 32, 34},   {"Q4_0", Q4_0, 32, 18},   {"Q4_1", Q4_1, 32, 20},
    {"Q5_0", Q5_0, 32, 22},   {"Q5_1", Q5_1, 32, 24},   {"Q4_K", Q4_K, 256, 144},
    {"Q5_K", Q5_K, 256, 176}, {"Q6_K", Q6_K, 256, 210},
};

static double half(const uint8_t *at) { return from_half(at[0] | at[1] << 8); }

static Weight affine(double scale, int quant, double offset) {
  return (Weight){scale * quant + offset, fabs(scale * quant) + fabs(offset)};
}

static int nibble(const uint8_t *qs, int n) { return n < 16 ? qs[n] & 15 : qs[n - 16] >> 4; }

// qh[4], qs[16]
static int five_bits(const uint8_t *qh, int n) {
  return nibble(qh + 4, n) + 16 * (qh[n / 8] >> n % 8 & 1);
}

// d, dmin, scales[12], in Q5_K qh[32], qs[128]
static Weight k_weight(const uint8_t *block, int n, bool has_fifth) {
  const uint8_t *s = block + 4, *qh = block + 16, *qs = block + (has_fifth ? 48 : 16);
  int j = n / 32, byte = qs[n / 64 * 32 + n % 32];
  int scale = j < 4 ? s[j] & 63 : (s[j + 4] & 15) | (s[j - 4] >> 6) << 4;
  int minimum = j < 4 ? s[j + 4] & 63 : s[j + 4] >> 4 | (s[j] >> 6) << 4;
  int quant = (j % 2 ? byte >> 4 : byte & 15) + (has_fifth ? 16 * (qh[n % 32] >> j & 1) : 0);
  return affine(half(block) * scale, quant, -half(block + 2) * minimum);
}

// ql[128], qh[64], scales[16], d
static Weight q6_k_weight(const uint8_t *block, int n) {
  int within = n % 128, byte = block[n / 128 * 64 + within % 64];
  int high = block[128 + n / 128 * 32 + n % 32] >> within / 32 * 2 & 3;
  double scale = half(block + 208) * (int8_t)block[192 + n / 16];
  return affine(scale, (within < 64 ? byte & 15 : byte >> 4) + 16 * high, -32 * scale);
}

Weight decode_weight(WeightType type, const uint8_t *block, int n) {
  float value = 0;
  switch (type) {
    case F32: memcpy(&value, block, 4); break;
    case F16: value = half(block); break;
    case BF16: memcpy((char *)&value + 2, block, 2); break;
    case Q8_0: return affine(half(block), (int8_t)block[2 + n], 0);
    case Q4_0: return affine(half(block), nibble(block + 2, n), -8 * half(block));
    case Q4_1: return affine(half(block), nibble(block + 4, n), half(block + 2));
    case Q5_0: return affine(half(block), five_bits(block + 2, n), -16 * half(block));
    case Q5_1: return affine(half(block), five_bits(block + 4, n), half(block + 2));
    case Q4_K: return k_weight(block, n, false);
    case Q5_K: return k_weight(block, n, true);
    case Q6_K: return q6_k_weight(block, n);
  }
  return affine(value, 1, 0);
}
