// Seeded random numbers, and float16 by its definition.
#include "harness.h"

static uint64_t state;

void seed_random(uint64_t seed) { state = seed; }

// SplitMix64.
uint64_t random_bits(void) {
  uint64_t x = state += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

int between(int least, int most) { return least + random_bits() % (most - least + 1); }

double uniform(double least, double most) {
  return least + (most - least) * ((random_bits() >> 11) * 0x1p-53);
}

// For finite values.
double from_half(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  int64_t units = exponent ? (int64_t)(1024 + fraction) << (exponent - 1) : fraction;
  return (bits >> 15 ? -units : units) * 0x1p-24;
}

// Rounds ties to even, and saturates as the KV cache does.
uint16_t to_half(double value) {
  double units = (fabs(value) < 65504 ? fabs(value) : 65504) * 0x1p24;
  int shift = 53 - __builtin_clzll((uint64_t)units | 1024);  // Leaves 11 bits.
  return ((shift << 10) + (int)rint(units / (1 << shift))) | (signbit(value) ? 0x8000 : 0);
}
