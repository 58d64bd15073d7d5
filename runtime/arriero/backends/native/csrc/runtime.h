// What the kernels share: the state of a step, threads and scratch memory.
#pragma once

#include <stdbool.h>

#include "arriero.h"
#include "pool.h"

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE int64_t divide_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }
INLINE int64_t round_up(int64_t size, int64_t unit) { return divide_up(size, unit) * unit; }
INLINE float *row_of(Tensor tensor, int row) { return tensor.data + (size_t)row * tensor.stride; }

// Memory that lasts for one operation. It grows to the largest size that was asked for.
typedef struct {
  void *data;
  size_t bytes;
} Scratch;

enum { SCRATCHES = 4 };

// The most memory that attention or sampling takes to spread its work. The tests set it lower.
#ifndef MAX_SCRATCH_BYTES
#define MAX_SCRATCH_BYTES (16 << 20)
#endif

struct Runtime {
  const Kernels *kernels;
  Pool *pool;
  int threads;
  Scratch scratch[SCRATCHES];
  const Step *step;
  int rows;  // The step's tokens, or after OP_SELECT_OUTPUTS its outputs.
};

// Returns false if it is out of memory.
typedef bool Operation(Runtime *runtime, const void *arguments);

struct Kernels {
  const char *name;
  int lanes;  // Floats in a vector, and so rows in a panel.
  Operation *operations[OP_KINDS];
};

// At least `bytes` of scratch `n`, aligned for any vector. Null if it is out of memory.
void *reserve(Runtime *runtime, int n, size_t bytes);

typedef void RowTask(const Runtime *runtime, const void *job, int first, int end);

// How many of `count` items make one task. `width` is the floats that it handles for each.
int range_size(const Runtime *runtime, int count, int width);

// Runs `task` over such ranges of [0, count).
void for_ranges(Runtime *runtime, RowTask *task, const void *job, int count, int width);

// The span that a row of the step belongs to.
const Span *span_of(const Step *step, int row);
