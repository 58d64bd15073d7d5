// Greedy, temperature, top-k, top-p and min-p sampling. backends/sampler.py is the reference.
//
// One pass finds the largest logit of each block of the vocabulary. A filter then reads only the
// blocks that can hold a candidate, and nothing is sorted.
#pragma once

#include "../simd/simd.h"
#include "noise.h"

enum { GUMBEL_BLOCK = 256 };

// Tokens that may still be drawn, in the order of their ids.
typedef struct {
  int32_t *ids;
  float *values;  // Their logits, and later their weights.
  float *spare;
  int count;
} Candidates;

typedef struct {
  Tensor logits;
  Draw *draws;
  int draw_count, tasks;
  float *scratch;
  size_t array_floats;  // Each task has four arrays of this size.
} SampleJob;

// Vector `n` of `count` values, with `filler` past their end.
INLINE Floats load_within(const float *values, int n, int count, float filler) {
  Floats v = load(values + n);
  return n + LANES <= count ? v : where(lane_numbers() < count - n, v, broadcast(filler));
}

// Returns the largest logit, or NaN if any is not finite.
static float find_block_peaks(const float *logits, int size, float *peaks) {
  float peak = -INFINITY;
  Floats zeros = {0};
  for (int first = 0; first < size; first += GUMBEL_BLOCK, peaks++) {
    Floats largest = broadcast(logits[first]), sum = {0};
    for (int n = first; n < MIN(first + GUMBEL_BLOCK, size); n += LANES) {
      Floats v = load_within(logits, n, size, logits[first]);
      largest = max_of(largest, v);
      sum += v * 0;
    }
    zeros += sum;
    *peaks = max_lanes(largest);
    peak = MAX(peak, *peaks);
  }
  return peak + sum_lanes(zeros);
}

// The largest v for which the values of at least v reach `target` in number, or else in their sum.
// If they all fall short, it is the smallest value. This is quickselect, on a copy in `spare`.
static float threshold(const float *values, int count, double target, bool by_sum, float *spare) {
  memcpy(spare, values, count * sizeof *spare);
  for (uint32_t random = 1;; random = random * 1664525 + 1013904223) {
    float pivot = spare[(uint64_t)random * count >> 32];
    int above = 0, below = 0;
    double sum_above = 0;
    for (int n = 0; n < count; n++) {
      above += spare[n] > pivot;
      below += spare[n] < pivot;
      sum_above += spare[n] > pivot ? spare[n] : 0;
    }
    double over = by_sum ? sum_above : above;
    double reached = over + (count - above - below) * (by_sum ? (double)pivot : 1);
    bool goes_up = above && over >= target;
    if (!goes_up && (reached >= target || !below)) return pivot;
    if (!goes_up) target -= reached;
    int kept = 0;
    for (int n = 0; n < count; n++) {
      float value = spare[kept] = spare[n];
      kept += goes_up ? value > pivot : value < pivot;
    }
    count = kept;
  }
}

static void gather(Candidates *c, const float *logits, int size, const float *peaks, float least) {
  int count = 0;
  for (int first = 0; first < size; first += GUMBEL_BLOCK) {
    if (peaks[first / GUMBEL_BLOCK] < least) continue;
    for (int id = first; id < MIN(first + GUMBEL_BLOCK, size); id++) {
      c->ids[count] = id;
      c->values[count] = logits[id];
      count += logits[id] >= least;
    }
  }
  c->count = count;
}

static void keep_at_least(Candidates *c, float least) {
  int count = 0;
  for (int n = 0; n < c->count; n++) {
    c->ids[count] = c->ids[n];
    float value = c->values[count] = c->values[n];
    count += value >= least;
  }
  c->count = count;
}

// Sets weights to e^((logits - peak) / temperature), and returns their sum.
static float weigh_logits(const float *logits, int count, float peak, float temperature,
                          float *weights) {
  Floats totals = {0};
  for (int n = 0; n < count; n += LANES) {
    Floats v = exp_of((load_within(logits, n, count, -INFINITY) - peak) * (1 / temperature));
    store(weights + n, v);
    totals += v;
  }
  return sum_lanes(totals);
}

// Leaves the weights of the tokens that pass the filters.
static void filter(Candidates *c, const Draw *draw, const float *logits, int size,
                   const float *peaks, float peak) {
  int k = draw->top_k, blocks = divide_up(size, GUMBEL_BLOCK);
  float total = 0, temperature = draw->temperature;
  if (0 < k && k < size) {
    // At least k tokens reach the k-th largest of the blocks' peaks.
    float bound = k > blocks ? -INFINITY : threshold(peaks, blocks, k, false, c->spare);
    gather(c, logits, size, peaks, bound);
    keep_at_least(c, threshold(c->values, c->count, k, false, c->spare));
    total = weigh_logits(c->values, c->count, peak, temperature, c->values);
  } else {
    float least = draw->min_p;
    if (draw->top_p < 1) {
      total = weigh_logits(logits, size, peak, temperature, c->spare);
      // Tokens under this weigh too little, even all together, to be in the nucleus.
      least = MAX(least, (1 - draw->top_p) * total / size);
    }
    // Halved, so that rounding cannot lose a token. The exact cut follows.
    float bound = least > 0 ? peak + temperature * logf(MIN(least, 1) / 2) : -INFINITY;
    gather(c, logits, size, peaks, bound);
    weigh_logits(c->values, c->count, peak, temperature, c->values);
  }
  float least = draw->min_p;
  double nucleus = (double)draw->top_p * total;
  if (draw->top_p < 1)
    least = fmaxf(least, threshold(c->values, c->count, nucleus, true, c->spare));
  if (least > 0) keep_at_least(c, MIN(least, 1));
}

// Gumbel-max in two rounds: a block of the vocabulary, and then a token in it.
static int gumbel_max(const Candidates *c, const Draw *draw) {
  int best_first = 0, best_end = 0, token = -1;
  double best = -1;
  for (int first = 0, end; first < c->count; first = end) {
    int block = c->ids[first] / GUMBEL_BLOCK;
    float weight = 0;
    for (end = first; end < c->count && c->ids[end] / GUMBEL_BLOCK == block; end++)
      weight += c->values[end];
    double score = weight / exponential_noise(draw->seed, draw->position, GUMBEL_BLOCK + block);
    if (score > best) best = score, best_first = first, best_end = end;
  }
  best = -1;
  for (int n = best_first; n < best_end; n++) {
    double noise = exponential_noise(draw->seed, draw->position, c->ids[n] % GUMBEL_BLOCK);
    if (c->values[n] / noise > best) best = c->values[n] / noise, token = c->ids[n];
  }
  return token;
}

static void sample_row(const SampleJob *job, Draw *draw, float *peaks) {
  const float *logits = row_of(job->logits, draw->row);
  size_t array = job->array_floats;
  float peak = find_block_peaks(logits, job->logits.width, peaks);
  Candidates candidates = {(int32_t *)(peaks + array), peaks + 2 * array, peaks + 3 * array, 0};
  if (!isfinite(peak)) {
    draw->token = -1;
  } else if (draw->temperature == 0) {
    gather(&candidates, logits, job->logits.width, peaks, peak);
    draw->token = candidates.ids[0];
  } else {
    filter(&candidates, draw, logits, job->logits.width, peaks, peak);
    draw->token = gumbel_max(&candidates, draw);
  }
}

static void sample_task(const void *argument, int task, int thread) {
  (void)thread;
  const SampleJob *job = argument;
  for (int n = task; n < job->draw_count; n += job->tasks)
    sample_row(job, &job->draws[n], job->scratch + 4 * task * job->array_floats);
}

static bool sample(Runtime *runtime, const void *arguments) {
  const Sample *op = arguments;
  SampleJob job = {op->logits, runtime->step->draws, .draw_count = runtime->step->draw_count,
                   .array_floats = op->logits.stride};
  size_t task_bytes = 4 * job.array_floats * sizeof(float);
  int most_tasks = MIN(runtime->threads, MAX(1, (int)(MAX_SCRATCH_BYTES / task_bytes)));
  job.tasks = MIN(job.draw_count, most_tasks);
  job.scratch = reserve(runtime, 2, most_tasks * task_bytes);
  if (job.scratch) pool_run(runtime->pool, sample_task, &job, job.tasks);
  return job.scratch;
}
