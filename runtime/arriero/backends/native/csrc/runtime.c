// Runs a list of operations.
#include "runtime.h"

#include <errno.h>
#include <stdlib.h>

enum {
  ALIGNMENT = 64,
  MIN_TASK_FLOATS = 4096,  // A smaller task costs less than handing it to another core.
  TASKS_PER_THREAD = 4,
};

Runtime *arriero_create(const Kernels *kernels, int32_t threads) {
  Runtime *runtime = calloc(1, sizeof *runtime);
  if (!runtime) return NULL;
  *runtime = (Runtime){.kernels = kernels, .pool = pool_create(threads), .threads = threads};
  if (runtime->pool) return runtime;
  free(runtime);
  return NULL;
}

void arriero_destroy(Runtime *runtime) {
  pool_destroy(runtime->pool);
  for (int n = 0; n < SCRATCHES; n++) free(runtime->scratch[n].data);
  free(runtime);
}

int32_t arriero_run(Runtime *runtime, const Op *ops, int32_t count, const Step *step) {
  runtime->step = step;
  runtime->rows = step->token_count;
  bool ok = true;
  for (int n = 0; ok && runtime->rows && n < count; n++)
    ok = runtime->kernels->operations[ops[n].kind](runtime, ops[n].arguments);
  pool_rest(runtime->pool);
  return ok ? 0 : ENOMEM;
}

void *reserve(Runtime *runtime, int n, size_t bytes) {
  Scratch *scratch = &runtime->scratch[n];
  if (!scratch->data || scratch->bytes < bytes) {
    free(scratch->data);
    scratch->bytes = round_up(MAX(bytes, 1), ALIGNMENT);
    scratch->data = aligned_alloc(ALIGNMENT, scratch->bytes);
  }
  return scratch->data;
}

typedef struct {
  const Runtime *runtime;
  RowTask *task;
  const void *job;
  int count, size;
} Ranges;

static void run_range(const void *job, int n, int thread) {
  (void)thread;
  const Ranges *ranges = job;
  int first = n * ranges->size;
  ranges->task(ranges->runtime, ranges->job, first, MIN(first + ranges->size, ranges->count));
}

int range_size(const Runtime *runtime, int count, int width) {
  int even = divide_up(count, TASKS_PER_THREAD * runtime->threads);
  return MAX(even, divide_up(MIN_TASK_FLOATS, width));
}

void for_ranges(Runtime *runtime, RowTask *task, const void *job, int count, int width) {
  Ranges ranges = {runtime, task, job, count, range_size(runtime, count, width)};
  pool_run(runtime->pool, run_range, &ranges, divide_up(count, ranges.size));
}

const Span *span_of(const Step *step, int row) {
  int low = 0, high = step->span_count - 1;
  while (low < high) {
    int middle = (low + high + 1) / 2;
    if (step->spans[middle].first_row <= row) low = middle;
    else high = middle - 1;
  }
  return &step->spans[low];
}
