// GELU, in the two forms that encoders are trained with.
#pragma once

#include "../simd/simd.h"

// x times the normal distribution at x. Its tail is formula 7.1.26 of Abramowitz and Stegun, which
// is within 1e-7.
INLINE Floats gelu_erf(Floats x) {
  Floats t = 1.0f / fma_of(abs_of(x), broadcast(0.3275911f * 0.70710678f), broadcast(1));
  Floats series = broadcast(1.061405429f / 2);
  series = fma_of(series, t, broadcast(-1.453152027f / 2));
  series = fma_of(series, t, broadcast(1.421413741f / 2));
  series = fma_of(series, t, broadcast(-0.284496736f / 2));
  series = fma_of(series, t, broadcast(0.254829592f / 2));
  Floats tail = series * t * exp_of(x * x * -0.5f);
  return x * where(x < 0.0f, tail, 1.0f - tail);
}

// x (1 + tanh u) / 2, which is x / (1 + e^-2u).
INLINE Floats gelu_tanh(Floats x) {
  const float factor = -1.59576912f;  // -2 sqrt(2 / pi)
  return x / (1.0f + exp_of(x * fma_of(x * x, broadcast(0.044715f * factor), broadcast(factor))));
}
