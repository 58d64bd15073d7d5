// Attention of a few query rows over one segment of a sequence's keys.
//
// A row is one head of one token. All rows here share a KV head, and so each load of K and V.
#pragma once

#include "kv_cache.h"

enum {
  SEGMENT_PAGES = 16,
  SEGMENT_KEYS = SEGMENT_PAGES * PAGE_TOKENS,
  BLOCK_ROWS = 6,
  BLOCK_VECTORS = REGISTERS / 8,  // So three quarters of the registers hold sums.
  BLOCK_COLUMNS = BLOCK_VECTORS * LANES,
};

// One row's result over some of its keys: sum(e^(score - peak) * value), and what divides it.
typedef struct {
  float peak, total;  // `total` is 0 if the row saw no key.
  _Alignas(64) float values[];
} Partial;

INLINE size_t partial_bytes(int head_dim) {
  return sizeof(Partial) + round_up(4 * round_up(head_dim, BLOCK_COLUMNS), 64);
}

INLINE Partial *partial_at(void *partials, size_t n, int head_dim) {
  return (Partial *)((char *)partials + n * partial_bytes(head_dim));
}

typedef struct {
  int head_dim;
  // This segment's pages, and then the next one's to prefetch. Unused entries repeat a used one.
  const uint16_t *pages[2 * SEGMENT_PAGES];
  // The keys that each row sees, counted from the segment's start. Both ascend with the row.
  int first[BLOCK_ROWS], end[BLOCK_ROWS];
} Segment;

// sums[r][v] += x[r][i] * columns[v][i * stride], for i up to `count`. `ahead` is in bytes.
INLINE void accumulate(int rows, Floats sums[][BLOCK_VECTORS], const float *x, int x_stride,
                       const uint16_t *const *columns, int stride, int count, uintptr_t ahead) {
  for (int i = 0; i < count; i++) {
    Floats cached[BLOCK_VECTORS];
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
      const uint16_t *at = columns[v] + (size_t)i * stride;
      cached[v] = load_halves(at);
      if (v * LANES % PAGE_TOKENS == 0)
        __builtin_prefetch((const void *)((uintptr_t)at + ahead), 0, 2);
    }
    UNROLL for (int r = 0; r < rows; r++) {
      Floats factor = broadcast(x[(size_t)r * x_stride + i]);
      UNROLL for (int v = 0; v < BLOCK_VECTORS; v++)
        sums[r][v] = fma_of(factor, cached[v], sums[r][v]);
    }
  }
}

// `first` is a multiple of BLOCK_COLUMNS. While it reads a page's keys, it prefetches the values.
INLINE void score_keys(int rows, const Segment *segment, const float *queries, int first, int end,
                       float scores[][SEGMENT_KEYS]) {
  int size = segment->head_dim;
  for (int key = first; key < end; key += BLOCK_COLUMNS) {
    Floats sums[BLOCK_ROWS][BLOCK_VECTORS];
    const uint16_t *columns[BLOCK_VECTORS];
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
      int page = key / PAGE_TOKENS + v * LANES / PAGE_TOKENS;
      columns[v] = segment->pages[page] + v * LANES % PAGE_TOKENS;
      UNROLL for (int r = 0; r < rows; r++) sums[r][v] = (Floats){0};
    }
    accumulate(rows, sums, queries, size, columns, PAGE_TOKENS, size, 2 * PAGE_TOKENS * size);
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) store(&scores[r][key + v * LANES], sums[r][v]);
  }
}

// Turns scores[first:end] into weights. Only those from `seen` to `seen_end` are above 0.
static void weigh_scores(float *scores, int first, int end, int seen, int seen_end,
                         Partial *result) {
  for (int key = first; key < MIN(seen, end); key++) scores[key] = -INFINITY;
  for (int key = MAX(seen_end, first); key < round_up(end, LANES); key++) scores[key] = -INFINITY;
  Floats peaks = broadcast(-1e30f), totals = {0};
  for (int key = first; key < end; key += LANES) peaks = max_of(peaks, load(scores + key));
  float peak = max_lanes(peaks);
  for (int key = first; key < end; key += LANES) {
    Floats weights = exp_of(load(scores + key) - peak);
    store(scores + key, weights);
    totals += weights;
  }
  result->peak = peak;
  result->total = sum_lanes(totals);
}

// While it reads a page's values, it prefetches keys of the next segment.
INLINE void mix_values(int rows, const Segment *segment, float weights[][SEGMENT_KEYS], int first,
                       int end, Partial *results) {
  int size = segment->head_dim;
  for (int column = 0; column < size; column += BLOCK_COLUMNS) {
    Floats sums[BLOCK_ROWS][BLOCK_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) sums[r][v] = (Floats){0};
    for (int key = first, count; key < end; key += count) {
      int page = key / PAGE_TOKENS, offset = key % PAGE_TOKENS;
      const uint16_t *values = segment->pages[page] + PAGE_TOKENS * size, *columns[BLOCK_VECTORS];
      // Past the end of a head these read other data, into sums that nothing uses.
      UNROLL for (int v = 0; v < BLOCK_VECTORS; v++)
        columns[v] = values + offset * size + column + v * LANES;
      uintptr_t ahead = (uintptr_t)segment->pages[SEGMENT_PAGES + page] - (uintptr_t)values;
      count = MIN(PAGE_TOKENS - offset, end - key);
      accumulate(rows, sums, (float *)weights + key, SEGMENT_KEYS, columns, size, count, ahead);
    }
    UNROLL for (int r = 0; r < rows; r++) {
      float *output = partial_at(results, r, size)->values + column;
      UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) store(output + v * LANES, sums[r][v]);
    }
  }
}

INLINE void attend_rows(int rows, const Segment *segment, const float *queries, Partial *results) {
  _Alignas(64) float scores[BLOCK_ROWS][SEGMENT_KEYS];
  int first = segment->first[0], end = segment->end[rows - 1];
  int aligned = first - first % BLOCK_COLUMNS;
  score_keys(rows, segment, queries, aligned, end, scores);
  for (int r = 0; r < rows; r++) {
    Partial *result = partial_at(results, r, segment->head_dim);
    weigh_scores(scores[r], aligned, end, segment->first[r], segment->end[r], result);
  }
  mix_values(rows, segment, scores, first, end, results);
}

// `queries` is [rows, head_dim], already scaled.
static void attend_segment(int rows, const Segment *segment, const float *queries,
                           Partial *results) {
  switch (rows) {  // Each case makes `rows` a constant, so that the sums stay in registers.
    case 1: attend_rows(1, segment, queries, results); break;
    case 2: attend_rows(2, segment, queries, results); break;
    case 3: attend_rows(3, segment, queries, results); break;
    case 4: attend_rows(4, segment, queries, results); break;
    case 5: attend_rows(5, segment, queries, results); break;
    case 6: attend_rows(6, segment, queries, results); break;
  }
}

// Adds a later segment's result to `into`.
static void merge_partial(Partial *into, const Partial *next, int head_dim) {
  if (next->total == 0) return;
  if (into->total == 0) {
    memcpy(into, next, partial_bytes(head_dim));
    return;
  }
  bool rises = next->peak > into->peak;
  float shrink = exp_of(broadcast(-fabsf(next->peak - into->peak)))[0];
  float old = rises ? shrink : 1, new = rises ? 1 : shrink;
  for (int n = 0; n < head_dim; n += LANES)
    store(into->values + n, load(into->values + n) * old + load(next->values + n) * new);
  into->total = into->total * old + next->total * new;
  into->peak = MAX(into->peak, next->peak);
}
