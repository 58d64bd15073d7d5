// Rotary position embedding. Python computes the frequencies, so every RoPE type is the same here.
#pragma once

#include "../simd/simd.h"

static void angles_of_rows(const Runtime *runtime, const void *job, int first, int end) {
  const Angles *op = job;
  int pairs = op->output.width / 2;
  for (int row = first; row < end; row++) {
    const Span *span = span_of(runtime->step, row);
    double position = span->position + (row - span->first_row);
    float *output = row_of(op->output, row);
    for (int n = 0; n < pairs; n++) {
      output[n] = op->scale * cos(position * op->frequencies[n]);
      output[pairs + n] = op->scale * sin(position * op->frequencies[n]);
    }
  }
}

static bool angles(Runtime *runtime, const void *arguments) {
  const Angles *op = arguments;
  for_ranges(runtime, angles_of_rows, op, runtime->rows, 16 * op->output.width);
  return true;
}

// Pair n is x[n * step] and x[n * step + gap].
INLINE void rotate(float *restrict x, const float *restrict angles, int pairs, int step, int gap) {
  for (int n = 0; n < pairs; n++) {
    float a = x[n * step], b = x[n * step + gap], cosine = angles[n], sine = angles[pairs + n];
    x[n * step] = a * cosine - b * sine;
    x[n * step + gap] = a * sine + b * cosine;
  }
}

static void rope_rows(const Runtime *runtime, const void *job, int first, int end) {
  (void)runtime;
  const Rope *op = job;
  int head_dim = op->angles.width, pairs = head_dim / 2;
  for (int row = first; row < end; row++) {
    for (int n = 0; n < 2; n++) {
      Tensor tensor = n ? op->keys : op->queries;
      for (int head = 0; head < tensor.width; head += head_dim) {
        float *x = row_of(tensor, row) + head;
        if (op->interleaved) rotate(x, row_of(op->angles, row), pairs, 2, 1);
        else rotate(x, row_of(op->angles, row), pairs, 1, pairs);
      }
    }
  }
}

static bool rope(Runtime *runtime, const void *arguments) {
  const Rope *op = arguments;
  for_ranges(runtime, rope_rows, op, runtime->rows, op->queries.width + op->keys.width);
  return true;
}
