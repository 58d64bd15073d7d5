// RMSNorm, LayerNorm, and the selection of a step's output rows.
#pragma once

#include "../simd/simd.h"

// 1 / the root of the mean square.
INLINE float inverse_rms(const float *x, int width, float epsilon) {
  Floats squares = {0};
  int n = 0;
  for (; n + LANES <= width; n += LANES) squares = fma_of(load(x + n), load(x + n), squares);
  float sum = sum_lanes(squares);
  for (; n < width; n++) sum += x[n] * x[n];
  return 1 / sqrtf(sum / width + epsilon);
}

static void head_norm_rows(const Runtime *runtime, const void *job, int first, int end) {
  (void)runtime;
  const HeadNorm *op = job;
  for (int row = first; row < end; row++) {
    for (int head = 0; head < op->heads.width; head += op->head_dim) {
      float *restrict x = row_of(op->heads, row) + head;
      float scale = inverse_rms(x, op->head_dim, op->norm.epsilon);
      for (int n = 0; n < op->head_dim; n++) x[n] = x[n] * scale * op->norm.weight[n];
    }
  }
}

static bool head_norm(Runtime *runtime, const void *arguments) {
  const HeadNorm *op = arguments;
  for_ranges(runtime, head_norm_rows, op, runtime->rows, op->heads.width);
  return true;
}

// The padding is zeros, before and after.
static void layer_norm_rows(const Runtime *runtime, const void *job, int first, int end) {
  (void)runtime;
  const LayerNorm *op = job;
  int width = op->rows.width;
  for (int row = first; row < end; row++) {
    float *x = row_of(op->rows, row);
    Floats sums = {0};
    for (int n = 0; n < width; n += LANES) sums += load(x + n);
    float mean = sum_lanes(sums) / width;
    for (int n = 0; n < width; n += LANES)
      store(x + n, where(lane_numbers() < width - n, load(x + n) - mean, (Floats){0}));
    float scale = inverse_rms(x, width, op->epsilon);
    for (int n = 0; n < width; n += LANES) {
      Floats y = fma_of(load(x + n) * scale, load(op->weight + n), load(op->bias + n));
      store(x + n, where(lane_numbers() < width - n, y, (Floats){0}));
    }
  }
}

static bool layer_norm(Runtime *runtime, const void *arguments) {
  const LayerNorm *op = arguments;
  for_ranges(runtime, layer_norm_rows, op, runtime->rows, op->rows.width);
  return true;
}

static void select_lora_runs(const Step *step) {
  for (int n = 0, row = 0; n < step->lora_run_count; n++) {
    LoraRun *run = &step->lora_runs[n];
    int end = run->first_row + run->count;
    while (row < step->output_count && step->output_rows[row] < run->first_row) row++;
    run->first_row = row;
    while (row < step->output_count && step->output_rows[row] < end) row++;
    run->count = row - run->first_row;
  }
}

static bool select_outputs(Runtime *runtime, const void *arguments) {
  const SelectOutputs *op = arguments;
  const Step *step = runtime->step;
  for (int row = 0; row < step->output_count; row++) {
    for (int n = 0; n < 2 && step->output_rows[row] != row; n++) {
      Tensor tensor = op->tensors[n];
      memcpy(row_of(tensor, row), row_of(tensor, step->output_rows[row]), 4 * tensor.stride);
    }
  }
  select_lora_runs(step);
  runtime->rows = step->output_count;
  return true;
}
