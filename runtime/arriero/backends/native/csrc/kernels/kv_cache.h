// Finds pages in the KV cache, and appends to them. arriero.h describes the layout.
#pragma once

#include "../simd/simd.h"

INLINE int page_values(const Attention *op) { return PAGE_TOKENS * op->head_dim; }
INLINE int kv_heads_of(const Attention *op) { return op->keys.width / op->head_dim; }

// A page's keys. Its values follow them, after `page_values`.
INLINE uint16_t *page_at(const Attention *op, int page, int head) {
  size_t in_extent = (size_t)head * EXTENT_PAGES + page % EXTENT_PAGES;
  return op->cache + page / EXTENT_PAGES * op->extent_stride + in_extent * 2 * page_values(op);
}

// Stores `count` floats as float16, `stride` apart.
INLINE void store_cached(uint16_t *to, int stride, const float *from, int count) {
  const Floats largest = broadcast(65504);
  for (int first = 0; first < count; first += LANES) {
    uint16_t halves[LANES];
    Floats x = load(from + first);
    // A value that is too large saturates. Adding 0 * x keeps an infinity from doing so.
    store_halves(halves, max_of(-largest, min_of(largest, x)) + x * 0);
    if (stride == 1 && first + LANES <= count) {
      memcpy(to + first, halves, sizeof halves);
    } else if (first + LANES <= count) {
      UNROLL for (int n = 0; n < LANES; n++) to[(first + n) * stride] = halves[n];
    } else {
      for (int n = 0; n < count - first; n++) to[(first + n) * stride] = halves[n];
    }
  }
}

// The range is over [KV head, row], so that threads rarely write to the same page.
static void append_to_cache(const Runtime *runtime, const void *job, int first, int end) {
  const Attention *op = job;
  int size = op->head_dim;
  for (int n = first; n < end; n++) {
    int head = n / runtime->rows, row = n % runtime->rows;
    const Span *span = span_of(runtime->step, row);
    int position = span->position + (row - span->first_row), offset = position % PAGE_TOKENS;
    int page = runtime->step->pages[span->first_page + position / PAGE_TOKENS];
    uint16_t *keys = page_at(op, page, head), *values = keys + page_values(op);
    // A head's rows are too far apart for the processor to foresee.
    for (int column = 0; row + 4 < runtime->rows && column < size; column += 16) {
      __builtin_prefetch(row_of(op->keys, row + 4) + head * size + column);
      __builtin_prefetch(row_of(op->values, row + 4) + head * size + column);
    }
    store_cached(keys + offset, PAGE_TOKENS, row_of(op->keys, row) + head * size, size);
    store_cached(values + offset * size, 1, row_of(op->values, row) + head * size, size);
  }
}
