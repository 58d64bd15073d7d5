// A linear layer: divides its matrix products into tasks, and stores their results.
#pragma once

#include "gelu.h"
#include "lora.h"

enum {
  TILE_BYTES = 256 << 10,  // A tile of activations stays in the L2 cache.
  MIN_TILE_TOKENS = 16,    // With fewer, reading the weights again costs more than that saves.
  MAX_TASK_ROWS = 64,
  LINEAR_TASKS_PER_THREAD = 16,
};

typedef struct {
  const Linear *op;
  Activations inputs;
  LoraJob lora;
  int prepare_rows;  // In each task that prepares the input.
  int task_panels;
  int first_task[MAX_PARTS + 1];  // Of each output within a tile, and then a tile's tasks.
  int output_count;
} LinearJob;

// The tasks that prepare the input come first, and then those that shrink it for the adapters.
static void input_task(const void *argument, int task, int thread) {
  (void)thread;
  const LinearJob *job = argument;
  int prepare_tasks = divide_up(job->inputs.tokens, job->prepare_rows);
  if (task >= prepare_tasks) {
    shrink(&job->lora, task - prepare_tasks);
    return;
  }
  Tensor input = job->op->input;
  int first = task * job->prepare_rows, end = MIN(first + job->prepare_rows, job->inputs.tokens);
  for (int row = first; row < end; row++)
    prepare_row(&job->inputs, row, row_of(input, row), input.width, job->op->norm);
}

INLINE void multiply_part(const LinearJob *job, int part, int panel, int panels, int first,
                          int tokens, TileSums *sums) {
  for (int p = 0; p < panels; p++) {
    if (job->lora.tasks) prefetch_expansion(&job->lora, part, panel + p, first, tokens);
    multiply_panel(&job->op->parts[part], panel + p, &job->inputs, first, tokens, sums[p]);
  }
  if (job->lora.tasks) expand(&job->lora, part, panel, panels, first, tokens, sums);
}

INLINE void store_panel(LinearMode mode, float *output, size_t stride, int tokens, Floats *sums,
                        const Floats *ups) {
  for (int t = 0; mode == LINEAR_GELU_ERF && t < tokens; t++) sums[t] = gelu_erf(sums[t]);
  for (int t = 0; mode == LINEAR_GELU_TANH && t < tokens; t++) sums[t] = gelu_tanh(sums[t]);
  for (int t = 0; t < tokens; t++, output += stride) {
    Floats y = sums[t];
    if (mode == LINEAR_SWIGLU) y = y * ups[t] / (1.0f + exp_of(-y));
    store(output, mode == LINEAR_ADD ? y + load(output) : y);
  }
}

static void linear_task(const void *argument, int task, int thread) {
  (void)thread;
  const LinearJob *job = argument;
  const Linear *op = job->op;
  const Activations *inputs = &job->inputs;
  int tile_tasks = job->first_task[job->output_count], part = 0;
  int first = task / tile_tasks * inputs->tile_tokens;
  int tokens = MIN(inputs->tile_tokens, inputs->tokens - first);
  for (task %= tile_tasks; task >= job->first_task[part + 1];) part++;

  int panel = (task - job->first_task[part]) * job->task_panels;
  int end = MIN(panel + job->task_panels, divide_up(op->parts[part].rows, LANES));
  Tensor output = op->outputs[part];
  for (int panels; panel < end; panel += panels) {
    TileSums sums[EXPAND_PANELS], ups[EXPAND_PANELS];
    panels = job->lora.tasks ? MIN(EXPAND_PANELS, end - panel) : 1;
    multiply_part(job, part, panel, panels, first, tokens, sums);
    if (op->mode == LINEAR_SWIGLU) multiply_part(job, 1, panel, panels, first, tokens, ups);
    for (int p = 0; p < panels; p++) {
      float *to = row_of(output, first) + (panel + p) * LANES;
      store_panel(op->mode, to, output.stride, tokens, sums[p], ups[p]);
    }
  }
}

static bool reserve_activations(Runtime *runtime, const Linear *op, Activations *inputs) {
  *inputs = (Activations){.groups = divide_up(op->input.width, GROUP), .tokens = runtime->rows};
  size_t count = (size_t)inputs->groups * inputs->tokens;
  for (int n = 0; n < op->part_count; n++) {
    if (is_float(op->parts[n].type)) {
      if (!(inputs->floats = reserve(runtime, 0, count * sizeof(FloatGroup)))) return false;
    } else if (op->wide_input && op->parts[n].type == Q8_0) {
      size_t bytes = count * sizeof(WideGroup) + inputs->tokens * sizeof(float);
      if (!(inputs->wide = reserve(runtime, 3, bytes))) return false;
      inputs->wide_scales = (float *)(inputs->wide + count);
    } else if (!(inputs->quantized = reserve(runtime, 1, count * sizeof(QuantizedGroup)))) {
      return false;
    }
  }
  int group_bytes = inputs->wide ? sizeof(WideGroup) : sizeof(QuantizedGroup);
  int token_bytes = inputs->groups * (inputs->floats ? (int)sizeof(FloatGroup) : group_bytes);
  int most = MIN(MAX(TILE_BYTES / token_bytes, MIN_TILE_TOKENS), MAX_TILE_TOKENS);
  inputs->tile_tokens = divide_up(inputs->tokens, divide_up(inputs->tokens, most));
  if (inputs->wide) inputs->tile_tokens = round_up(inputs->tile_tokens, WIDE_BLOCK_TOKENS);
  return true;
}

static bool linear(Runtime *runtime, const void *arguments) {
  const Linear *op = arguments;
  LinearJob job = {.op = op, .output_count = op->mode == LINEAR_SWIGLU ? 1 : op->part_count};
  if (!reserve_activations(runtime, op, &job.inputs)) return false;
  if (!plan_lora(runtime, op, &job.lora)) return false;
  job.prepare_rows = range_size(runtime, runtime->rows, op->input.width);
  int input_tasks = divide_up(runtime->rows, job.prepare_rows) + job.lora.tasks;
  pool_run(runtime->pool, input_task, &job, input_tasks);

  int tiles = divide_up(runtime->rows, job.inputs.tile_tokens);
  int64_t panels = 0;
  for (int n = 0; n < job.output_count; n++) panels += tiles * divide_up(op->parts[n].rows, LANES);
  int even = divide_up(panels, LINEAR_TASKS_PER_THREAD * runtime->threads);
  if (job.lora.tasks && even > 1) even = round_up(even, EXPAND_PANELS);
  job.task_panels = MIN(even, MAX_TASK_ROWS / LANES);
  int task_rows = job.task_panels * LANES;
  for (int n = 0; n < job.output_count; n++)
    job.first_task[n + 1] = job.first_task[n] + divide_up(op->parts[n].rows, task_rows);
  pool_run(runtime->pool, linear_task, &job, tiles * job.first_task[job.output_count]);
  return true;
}
