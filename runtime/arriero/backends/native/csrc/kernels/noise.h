// The sampler's random numbers. They equal those of `exponential_noise` in backends/sampler.py.
#pragma once

#include <math.h>

#include "../runtime.h"

// Value `n` of the Exp(1) stream for (seed, position). Philox 4x64-10 counts from 1, as in numpy.
static double exponential_noise(uint64_t seed, uint64_t position, int n) {
  uint64_t x[4] = {n / 4 + 1, 0, 0, 0};
  for (int round = 0; round < 10; round++) {
    __uint128_t low = (__uint128_t)0xD2E7470EE14C6C93 * x[0];
    __uint128_t high = (__uint128_t)0xCA5A826395121157 * x[2];
    x[0] = (uint64_t)(high >> 64) ^ x[1] ^ seed;
    x[1] = (uint64_t)high;
    x[2] = (uint64_t)(low >> 64) ^ x[3] ^ position;
    x[3] = (uint64_t)low;
    seed += 0x9E3779B97F4A7C15;
    position += 0xBB67AE8584CAA73B;
  }
  return -log(((x[n % 4] >> 12) + 0.5) * 0x1p-52);
}
