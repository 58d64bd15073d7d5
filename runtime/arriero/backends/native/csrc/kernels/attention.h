// Paged attention: divides a step's queries into tasks.
//
// A task is one KV head of a tile, which is a few consecutive tokens of one sequence. If that would
// leave threads idle, as in a decode of one long context, each segment of the keys is a task.
// Segments start at fixed positions and are merged in order, so the result is the same either way.
// The KV heads run in waves if their segments' results would not fit in memory together.
#pragma once

#include "attend.h"

enum { TILE_ROWS = 8 * BLOCK_ROWS, ATTENTION_TASKS_PER_THREAD = 4 };

typedef struct {
  const int32_t *pages;
  int first_row, tokens, position;
  int end_key;  // After the last key that any of its tokens sees.
  int first_segment, segments;
  int first_task;       // Among the tasks of one KV head.
  bool is_split;
  size_t first_partial;  // Of its [segment, row] results among one KV head's, if it is split.
} Tile;

typedef struct {
  const Attention *op;
  int kv_heads, group;  // `group` is the query heads of each KV head.
  Tile *tiles;
  int tile_count, tile_rows;
  int head_tasks, first_head;  // `first_head` is that of the current wave.
  size_t head_partials;        // The Partials that one KV head's split tiles need.
  Partial *partials;
  char *scratch;
  size_t scratch_bytes;  // For each thread: a tile's results, one block's, and the queries.
} AttentionJob;

INLINE int first_key(const Attention *op, int position) {
  return op->window ? MAX(0, position + 1 - op->window) : 0;
}

INLINE float *head_of(const AttentionJob *job, Tensor tensor, const Tile *tile, int head, int row) {
  int query_head = head * job->group + row % job->group;
  return row_of(tensor, tile->first_row + row / job->group) + query_head * job->op->head_dim;
}

static void store_output(const AttentionJob *job, const Tile *tile, int head, int row,
                         const Partial *result) {
  float *restrict output = head_of(job, job->op->output, tile, head, row);
  float scale = 1 / result->total;
  for (int n = 0; n < job->op->head_dim; n++) output[n] = result->values[n] * scale;
}

// Merges one segment into `results`, which has a Partial for each of the tile's rows.
static void attend_tile(const AttentionJob *job, const Tile *tile, int head, int number,
                        const float *queries, Partial *block, Partial *results) {
  const Attention *op = job->op;
  int size = op->head_dim, rows = tile->tokens * job->group, start = number * SEGMENT_KEYS;
  int last_page = (tile->end_key - 1) / PAGE_TOKENS;
  Segment segment;
  segment.head_dim = size;
  for (int n = 0; n < 2 * SEGMENT_PAGES; n++)
    segment.pages[n] = page_at(op, tile->pages[MIN(start / PAGE_TOKENS + n, last_page)], head);

  for (int first = 0; first < rows; first += BLOCK_ROWS) {
    int count = MIN(BLOCK_ROWS, rows - first);
    for (int r = 0; r < count; r++) {
      int position = tile->position + (first + r) / job->group;
      segment.first[r] = MAX(first_key(op, position) - start, 0);
      int end = op->bidirectional ? tile->end_key : position + 1;
      segment.end[r] = MIN(end - start, SEGMENT_KEYS);
    }
    if (segment.first[0] >= segment.end[count - 1]) continue;
    attend_segment(count, &segment, queries + (size_t)first * size, block);
    for (int r = 0; r < count; r++)
      merge_partial(partial_at(results, first + r, size), partial_at(block, r, size), size);
  }
}

INLINE Partial *split_results(const AttentionJob *job, const Tile *tile, int head, int segment) {
  size_t n = (head - job->first_head) * job->head_partials + tile->first_partial;
  n += (size_t)segment * tile->tokens * job->group;
  return partial_at(job->partials, n, job->op->head_dim);
}

static void attention_task(const void *argument, int task, int thread) {
  const AttentionJob *job = argument;
  const Attention *op = job->op;
  int head = job->first_head + task / job->head_tasks, size = op->head_dim;
  const Tile *tile = job->tiles;
  for (task %= job->head_tasks; task >= tile[1].first_task;) tile++;

  int rows = tile->tokens * job->group;
  Partial *results = (Partial *)(job->scratch + thread * job->scratch_bytes);
  Partial *block = partial_at(results, job->tile_rows, size);
  float *restrict queries = (float *)partial_at(block, BLOCK_ROWS, size);
  int first = task - tile->first_task, end = tile->is_split ? first + 1 : tile->segments;
  if (tile->is_split) results = split_results(job, tile, head, first);
  for (int row = 0; row < rows; row++) {
    const float *query = head_of(job, op->queries, tile, head, row);
    for (int n = 0; n < size; n++) queries[(size_t)row * size + n] = query[n] * op->scale;
    partial_at(results, row, size)->total = 0;
  }
  for (int n = first; n < end; n++)
    attend_tile(job, tile, head, tile->first_segment + n, queries, block, results);
  for (int row = 0; row < rows && !tile->is_split; row++)
    store_output(job, tile, head, row, partial_at(results, row, size));
}

static void merge_task(const void *argument, int task, int thread) {
  (void)thread;
  const AttentionJob *job = argument;
  const Tile *tile = &job->tiles[task % job->tile_count];
  int head = job->first_head + task / job->tile_count, size = job->op->head_dim;
  for (int row = 0; tile->is_split && row < tile->tokens * job->group; row++) {
    Partial *result = partial_at(split_results(job, tile, head, 0), row, size);
    for (int n = 1; n < tile->segments; n++)
      merge_partial(result, partial_at(split_results(job, tile, head, n), row, size), size);
    store_output(job, tile, head, row, result);
  }
}

// Returns the step's work, in tokens times segments.
static int64_t make_tiles(AttentionJob *job, const Step *step) {
  int most = job->tile_rows / job->group;
  int64_t work = 0;
  for (const Span *span = step->spans; span < step->spans + step->span_count; span++) {
    for (int offset = 0; offset < span->count; offset += most) {
      int tokens = MIN(most, span->count - offset), position = span->position + offset;
      int first = first_key(job->op, position) / SEGMENT_KEYS;
      int end_key = job->op->bidirectional ? span->position + span->count : position + tokens;
      int segments = divide_up(end_key, SEGMENT_KEYS) - first;
      job->tiles[job->tile_count++] = (Tile){
          step->pages + span->first_page, span->first_row + offset, tokens, position, end_key,
          .first_segment = first, .segments = segments};
      work += (int64_t)tokens * segments * job->kv_heads;
    }
  }
  return work;
}

// Splits the tiles whose tasks would have more than `most_work`. Returns how many KV heads fit
// in one wave.
static int split_tiles(AttentionJob *job, int64_t most_work) {
  size_t most_partials = MAX_SCRATCH_BYTES / partial_bytes(job->op->head_dim);
  for (Tile *tile = job->tiles; tile < job->tiles + job->tile_count; tile++) {
    int64_t work = (int64_t)tile->tokens * tile->segments;
    size_t end = job->head_partials + work * job->group;
    tile->is_split = tile->segments > 1 && work > most_work && end <= most_partials;
    tile->first_partial = job->head_partials;
    tile->first_task = job->head_tasks;
    if (tile->is_split) job->head_partials = end;
    job->head_tasks += tile->is_split ? tile->segments : 1;
  }
  job->tiles[job->tile_count].first_task = job->head_tasks;
  if (!job->head_partials) return job->kv_heads;
  return MIN(job->kv_heads, (int)(most_partials / job->head_partials));
}

static bool attention(Runtime *runtime, const void *arguments) {
  const Attention *op = arguments;
  int size = op->head_dim, threads = runtime->threads;
  AttentionJob job = {op, kv_heads_of(op), .group = op->queries.width / op->keys.width};
  for_ranges(runtime, append_to_cache, op, job.kv_heads * runtime->rows, 8 * size);

  job.tile_rows = MAX(TILE_ROWS, job.group);
  job.scratch_bytes = (2 * job.tile_rows + BLOCK_ROWS) * partial_bytes(size);
  job.scratch = reserve(runtime, 0, threads * job.scratch_bytes);
  job.tiles = reserve(runtime, 1, (runtime->rows + 1) * sizeof(Tile));
  if (!job.scratch || !job.tiles) return false;
  int64_t work = make_tiles(&job, runtime->step);
  int wanted_tasks = threads > 1 ? threads * ATTENTION_TASKS_PER_THREAD : 1;
  int wave = split_tiles(&job, work / wanted_tasks);
  job.partials = reserve(runtime, 2, wave * job.head_partials * partial_bytes(size));
  if (!job.partials) return false;

  for (; job.first_head < job.kv_heads; job.first_head += wave) {
    int heads = MIN(wave, job.kv_heads - job.first_head);
    pool_run(runtime->pool, attention_task, &job, heads * job.head_tasks);
    if (job.head_partials) pool_run(runtime->pool, merge_task, &job, heads * job.tile_count);
  }
  return true;
}
