// LoRA: adds B A x to a linear layer's product, with each token's own adapter.
//
// Shrinking (A x) shares a loop with the preparation of the layer's input, and expanding (B times
// that) is part of the layer's own tasks. So adapters add no loop for the threads to wait on. As in
// matmul.h, a token's result does not depend on the other tokens in its step.
#pragma once

#include "matmul.h"

enum {
  SHRINK_TASK_TOKENS = 32,
  SHRINK_TASK_RANKS = 16,
  SHRINK_RANKS = 4,   // Rows of A that share each load of the input.
  EXPAND_PANELS = 4,  // Panels of B that share each load of the shrunk input.
};

typedef struct {
  const Linear *op;
  const LoraRun *runs, *runs_end;
  int tasks;      // For shrinking. 0 if no adapter in the step changes this layer.
  int rank;       // The largest.
  float *shrunk;  // [part, token, rank]
  int tokens;
} LoraJob;

INLINE const Lora *lora_of(const LoraJob *job, const LoraRun *run, int part) {
  return &run->parts[job->op->first_part + part];
}

INLINE float *shrunk_at(const LoraJob *job, int part, int row) {
  return job->shrunk + ((size_t)part * job->tokens + row) * job->rank;
}

INLINE int shrink_tasks(const LoraRun *run, const Lora *lora) {
  return divide_up(run->count, SHRINK_TASK_TOKENS) * divide_up(lora->rank, SHRINK_TASK_RANKS);
}

// Returns false if it is out of memory.
static bool plan_lora(Runtime *runtime, const Linear *op, LoraJob *job) {
  const Step *step = runtime->step;
  *job = (LoraJob){op, .tokens = runtime->rows};
  if (!step->lora_run_count) return true;
  job->runs = step->lora_runs;
  job->runs_end = job->runs + step->lora_run_count;
  for (const LoraRun *run = job->runs; run < job->runs_end; run++) {
    for (int part = 0; part < op->part_count; part++) {
      job->tasks += shrink_tasks(run, lora_of(job, run, part));
      job->rank = MAX(job->rank, lora_of(job, run, part)->rank);
    }
  }
  job->shrunk = reserve(runtime, 2, sizeof(float) * op->part_count * job->tokens * job->rank);
  return job->shrunk;
}

// Multiplies up to SHRINK_RANKS rows of A by one or two tokens. `scales` completes their norm.
INLINE void shrink_block(int tokens, bool has_norm, const LoraJob *job, const uint16_t *a,
                         int ranks, int row, const float *scales, float *shrunk) {
  Tensor input = job->op->input;
  const float *norm = job->op->norm.weight;
  int columns = round_up(input.width, GROUP);
  const uint16_t *rows[SHRINK_RANKS];
  Floats sums[SHRINK_RANKS][2];
  UNROLL for (int r = 0; r < SHRINK_RANKS; r++) {
    rows[r] = a + (size_t)MIN(r, ranks - 1) * columns;
    sums[r][0] = sums[r][1] = (Floats){0};
  }
  for (int n = 0; n < columns; n += LANES) {
    // The next block's rows follow these.
    UNROLL for (int ahead = 0; ahead < SHRINK_RANKS * LANES; ahead += 32)
      __builtin_prefetch((const void *)((uintptr_t)a + 2 * (SHRINK_RANKS * (columns + n) + ahead)));
    Floats x[2];
    UNROLL for (int t = 0; t < tokens; t++) {
      x[t] = load(row_of(input, row + t) + n);
      if (has_norm) x[t] *= load(norm + n);
    }
    UNROLL for (int r = 0; r < SHRINK_RANKS; r++) {
      Floats weights = load_halves(rows[r] + n);
      UNROLL for (int t = 0; t < tokens; t++) sums[r][t] = fma_of(weights, x[t], sums[r][t]);
    }
  }
  UNROLL for (int r = 0; r < SHRINK_RANKS; r++)
    UNROLL for (int t = 0; t < tokens; t++)
      if (r < ranks) shrunk[t * job->rank + r] = sum_lanes(sums[r][t]) * scales[t];
}

static void shrink_part(const LoraJob *job, const LoraRun *run, int part, int task) {
  const Lora *lora = lora_of(job, run, part);
  Tensor input = job->op->input;
  Norm norm = job->op->norm;
  int rank_tasks = divide_up(lora->rank, SHRINK_TASK_RANKS);
  int first_rank = task % rank_tasks * SHRINK_TASK_RANKS;
  int end_rank = MIN(first_rank + SHRINK_TASK_RANKS, lora->rank);
  int row = run->first_row + task / rank_tasks * SHRINK_TASK_TOKENS;
  int end = MIN(row + SHRINK_TASK_TOKENS, run->first_row + run->count);
  for (; row < end; row += 2) {
    float scales[2] = {1, 1};
    for (int t = 0; norm.weight && t < MIN(2, end - row); t++)
      scales[t] = inverse_rms(row_of(input, row + t), input.width, norm.epsilon);
    for (int r = first_rank; r < end_rank; r += SHRINK_RANKS) {
      const uint16_t *a = lora->a + r * round_up(input.width, GROUP);
      float *shrunk = shrunk_at(job, part, row) + r;
      // Constants give each case a loop of its own.
      if (row + 1 == end) shrink_block(1, norm.weight, job, a, end_rank - r, row, scales, shrunk);
      else if (norm.weight) shrink_block(2, true, job, a, end_rank - r, row, scales, shrunk);
      else shrink_block(2, false, job, a, end_rank - r, row, scales, shrunk);
    }
  }
}

// `task` is below `job->tasks`.
static void shrink(const LoraJob *job, int task) {
  for (const LoraRun *run = job->runs;; run++) {
    for (int part = 0; part < job->op->part_count; part++) {
      int tasks = shrink_tasks(run, lora_of(job, run, part));
      if (task < tasks) {
        shrink_part(job, run, part, task);
        return;
      }
      task -= tasks;
    }
  }
}

// Adds B times one or two tokens' shrunk inputs to sums[panel][first + t].
INLINE void expand_block(int tokens, const uint16_t *const *b, int rank, const float *shrunk,
                         size_t stride, int first, int panels, TileSums *sums) {
  Floats changes[EXPAND_PANELS][2];
  UNROLL for (int p = 0; p < EXPAND_PANELS; p++) changes[p][0] = changes[p][1] = (Floats){0};
  for (size_t r = 0; r < (size_t)rank; r++) {
    Floats x[2];
    UNROLL for (int t = 0; t < tokens; t++) x[t] = broadcast(shrunk[(first + t) * stride + r]);
    UNROLL for (int p = 0; p < EXPAND_PANELS; p++) {
      Floats weights = load_halves(b[p] + r * LANES);
      UNROLL for (int t = 0; t < tokens; t++) changes[p][t] = fma_of(weights, x[t], changes[p][t]);
    }
  }
  UNROLL for (int p = 0; p < EXPAND_PANELS; p++)
    UNROLL for (int t = 0; t < tokens; t++)
      if (p < panels) sums[p][first + t] += changes[p][t];
}

// A run's B for one panel, and where its tokens are in a tile. The rank is 0 if it changes none.
typedef struct {
  const uint16_t *b;
  int rank, first, end;
} Expansion;

INLINE Expansion expansion_of(const LoraJob *job, const LoraRun *run, int part, int panel,
                              int first, int tokens) {
  const Lora *lora = lora_of(job, run, part);
  int start = MAX(run->first_row - first, 0);
  int end = MIN(run->first_row + run->count - first, tokens);
  if (!lora->rank || start >= end) return (Expansion){0};
  return (Expansion){lora->b + (size_t)panel * lora->rank * LANES, lora->rank, start, end};
}

// Asks for the panel's B, which then arrives while the base's weights are multiplied.
// It must be inlined, as GCC drops a call of a function that only prefetches.
INLINE void prefetch_expansion(const LoraJob *job, int part, int panel, int first, int tokens) {
  for (const LoraRun *run = job->runs; run < job->runs_end; run++) {
    Expansion e = expansion_of(job, run, part, panel, first, tokens);
    for (int n = 0; n < e.rank * LANES; n += 32) __builtin_prefetch(e.b + n);
  }
}

// Adds the adapters' share to sums[p][t], the outputs of `panel` + p for token `first` + t.
static void expand(const LoraJob *job, int part, int panel, int panels, int first, int tokens,
                   TileSums *sums) {
  const float *shrunk = shrunk_at(job, part, first);
  for (const LoraRun *run = job->runs; run < job->runs_end; run++) {
    Expansion e = expansion_of(job, run, part, panel, first, tokens);
    if (!e.rank) continue;
    const uint16_t *b[EXPAND_PANELS];
    UNROLL for (int p = 0; p < EXPAND_PANELS; p++) b[p] = e.b + MIN(p, panels - 1) * e.rank * LANES;
    for (; e.first + 2 <= e.end; e.first += 2)
      expand_block(2, b, e.rank, shrunk, job->rank, e.first, panels, sums);
    if (e.first < e.end) expand_block(1, b, e.rank, shrunk, job->rank, e.first, panels, sums);
  }
}
