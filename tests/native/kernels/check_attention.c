// Paged attention against a softmax in double precision, over keys and values rounded to float16.
#include "harness.h"

enum { MAX_SEQUENCES = 4, LAYERS = 2 };

typedef struct {
  int cached, count;  // Its tokens before the step, and in it.
} Lengths;

typedef struct {
  int head_dim, kv_heads, group, window;
  Lengths lengths[MAX_SEQUENCES];  // Ends at a count of 0.
  bool is_sharp;                   // Scores so far apart that most weights underflow.
} Case;

typedef struct {
  Lengths lengths;
  int first_page;
  Tensor keys, values;     // Of all its tokens.
  Tensor queries, output;  // Of those in the step.
} Sequence;

typedef struct {
  Case c;
  bool is_bidirectional;
  Sequence sequences[MAX_SEQUENCES];
  int sequence_count;
  int32_t *pages;
  uint16_t *cache;  // As it is before the step. The layer under test is the last.
  size_t layer_values, cache_bytes;
} Batch;

static int pages_of(Lengths l) { return (l.cached + l.count + PAGE_TOKENS - 1) / PAGE_TOKENS; }
static float scale_of(const Case *c) { return 1 / sqrt(c->head_dim); }

// The layout that arriero.h describes.
static size_t cache_index(const Batch *b, const Sequence *s, int token, int column, bool is_value) {
  int size = b->c.head_dim, page = b->pages[s->first_page + token / PAGE_TOKENS];
  int head = column / size, n = column % size, slot = token % PAGE_TOKENS;
  size_t extent = (page / EXTENT_PAGES * LAYERS + LAYERS - 1) * b->layer_values;
  size_t block = (head * EXTENT_PAGES + page % EXTENT_PAGES) * 2 + is_value;
  int within = is_value ? slot * size + n : n * PAGE_TOKENS + slot;
  return extent + block * PAGE_TOKENS * size + within;
}

static void write_cache(const Batch *b, uint16_t *cache, const Sequence *s, int first, int count) {
  for (int token = first; token < first + count; token++) {
    for (int n = 0; n < s->keys.width; n++) {
      cache[cache_index(b, s, token, n, false)] = to_half(row_at(s->keys, token)[n]);
      cache[cache_index(b, s, token, n, true)] = to_half(row_at(s->values, token)[n]);
    }
  }
}

// The cache's very last page is always in use, so that a read past CACHE_SLACK shows.
static int shuffle_pages(Batch *b, int used) {
  int total = (used / EXTENT_PAGES + 1) * EXTENT_PAGES;
  int32_t *order = allocate(sizeof *order * total);
  for (int n = 0; n < total; n++) order[n] = total - 1 - n;
  for (int n = 1; n < used; n++) {
    int other = between(n, total - 1), page = order[other];
    order[other] = order[n];
    order[n] = page;
  }
  b->pages = duplicate(order, sizeof *order * used);
  return total / EXTENT_PAGES;
}

static Batch make_batch(Case c, bool is_bidirectional) {
  Batch b = {c, .is_bidirectional = is_bidirectional};
  int width = c.kv_heads * c.head_dim, used = 0;
  for (int n = 0; n < MAX_SEQUENCES && c.lengths[n].count; n++) {
    Lengths l = c.lengths[n];
    Sequence *s = &b.sequences[b.sequence_count++];
    *s = (Sequence){l, used, .output = new_tensor(l.count, width * c.group)};
    s->keys = random_tensor(l.cached + l.count, width, 2);
    s->values = random_tensor(l.cached + l.count, width, 1);
    s->queries = random_tensor(l.count, width * c.group, c.is_sharp ? 80 : 3);
    // Too large for float16, so the cache must saturate it.
    if (c.is_sharp) row_at(s->values, l.cached)[0] = PICK(-100000, 100000);
    used += pages_of(l);
  }
  b.layer_values = (size_t)EXTENT_PAGES * 2 * PAGE_TOKENS * width;
  b.cache_bytes = 2 * (shuffle_pages(&b, used) * LAYERS * b.layer_values + CACHE_SLACK);
  b.cache = memset(allocate(b.cache_bytes), 0xff, b.cache_bytes);  // All NaN.
  for (Sequence *s = b.sequences; s < b.sequences + b.sequence_count; s++)
    write_cache(&b, b.cache, s, 0, s->lengths.cached);
  return b;
}

static void move_rows(Tensor to, int to_row, Tensor from, int from_row, int count) {
  memcpy(row_at(to, to_row), row_at(from, from_row), sizeof(float) * count * from.stride);
}

// Runs the next counts[n] tokens of each sequence, after the done[n] that earlier steps ran.
static Tensor run_step(const Batch *b, uint16_t *cache, const int *done, const int *counts,
                       int threads) {
  int rows = 0, span_count = 0, width = b->c.kv_heads * b->c.head_dim;
  for (int n = 0; n < b->sequence_count; n++) rows += counts[n];
  Attention op = {
      new_tensor(rows, width * b->c.group), new_tensor(rows, width), new_tensor(rows, width),
      new_tensor(rows, width * b->c.group), cache + (LAYERS - 1) * b->layer_values,
      LAYERS * b->layer_values, b->c.head_dim, b->c.window, scale_of(&b->c),
      b->is_bidirectional};
  Span spans[MAX_SEQUENCES];
  for (int n = 0, row = 0; n < b->sequence_count; row += counts[n++]) {
    const Sequence *s = &b->sequences[n];
    int position = s->lengths.cached + done[n];
    if (counts[n]) spans[span_count++] = (Span){row, counts[n], position, s->first_page};
    move_rows(op.queries, row, s->queries, done[n], counts[n]);
    move_rows(op.keys, row, s->keys, position, counts[n]);
    move_rows(op.values, row, s->values, position, counts[n]);
  }
  Step step = {rows, span_count, .spans = duplicate(spans, sizeof(Span) * span_count),
               .pages = b->pages};
  run_op(OP_ATTENTION, &op, &step, threads);
  require_zero_padding(op.output, rows);
  return op.output;
}

static Tensor rounded_to_halves(Tensor tensor, int rows) {
  Tensor copy = copy_rows(tensor, 0, rows);
  for (int row = 0; row < rows; row++)
    for (float *x = row_at(copy, row); x < row_at(copy, row) + copy.width; x++)
      *x = from_half(to_half(*x));
  return copy;
}

static void compare(const Case *c, const Sequence *s, bool is_bidirectional) {
  int size = c->head_dim, length = s->lengths.cached + s->lengths.count;
  Tensor keys = rounded_to_halves(s->keys, length), values = rounded_to_halves(s->values, length);
  double *weights = allocate(sizeof(double) * length), scale = scale_of(c);
  // A score's rounding error grows with its size, and becomes a weight's relative error.
  double tolerance = c->is_sharp ? 2e-4 : 1e-5;
  for (int row = 0; row < s->lengths.count; row++) {
    int end = s->lengths.cached + row + 1, first = c->window ? end - smaller(c->window, end) : 0;
    if (is_bidirectional) end = length;
    for (int head = 0; head < c->kv_heads * c->group; head++) {
      const float *query = row_at(s->queries, row) + head * size;
      int column = head / c->group * size;
      double peak = -INFINITY, total = 0;
      for (int key = first; key < end; key++) {
        double dot = 0;
        for (int n = 0; n < size; n++) dot += (double)query[n] * row_at(keys, key)[column + n];
        peak = fmax(peak, weights[key] = dot * scale);
      }
      for (int key = first; key < end; key++) total += weights[key] = exp(weights[key] - peak);
      for (int n = 0; n < size; n++) {
        double sum = 0, sizes = 0;
        for (int key = first; key < end; key++) {
          double term = weights[key] * row_at(values, key)[column + n];
          sum += term;
          sizes += fabs(term);
        }
        require_close(row_at(s->output, row)[head * size + n], sum / total,
                      tolerance * sizes / total + 1e-12, row, head * size + n);
      }
    }
  }
}

// The first run, on one thread, is compared with the reference. Later runs must repeat its bits.
static void run_batch(const Batch *b, const uint16_t *expected_cache, int threads, bool in_steps) {
  uint16_t *cache = duplicate(b->cache, b->cache_bytes);
  for (int done[MAX_SEQUENCES] = {0}, counts[MAX_SEQUENCES], rows = 1; rows;) {
    rows = 0;
    for (int n = 0; n < b->sequence_count; n++) {
      int left = b->sequences[n].lengths.count - done[n];
      int some = b->is_bidirectional ? left : left ? PICK(1, between(1, left), left) : 0;
      // A bidirectional span cannot be cut, so each has a step of its own.
      rows += counts[n] = !in_steps ? left : b->is_bidirectional && rows ? 0 : some;
    }
    if (!rows) break;
    Tensor output = run_step(b, cache, done, counts, threads);
    for (int n = 0, row = 0; n < b->sequence_count; done[n] += counts[n], row += counts[n++]) {
      Tensor whole = b->sequences[n].output;
      if (threads == 1 && !in_steps) move_rows(whole, 0, output, row, counts[n]);
      else require_same_bits(copy_rows(output, row, counts[n]), whole, done[n], counts[n]);
    }
  }
  REQUIRE(!memcmp(cache, expected_cache, b->cache_bytes), "the cache is wrong after the step");
}

static void check_direction(Case c, bool is_bidirectional) {
  describe("attention with %d x %d heads of %d, window %d, first span %d + %d, bidirectional %d",
           c.kv_heads, c.group, c.head_dim, c.window, c.lengths[0].cached, c.lengths[0].count,
           is_bidirectional);
  Batch b = make_batch(c, is_bidirectional);
  uint16_t *expected_cache = duplicate(b.cache, b.cache_bytes);
  for (Sequence *s = b.sequences; s < b.sequences + b.sequence_count; s++)
    write_cache(&b, expected_cache, s, s->lengths.cached, s->lengths.count);
  run_batch(&b, expected_cache, 1, false);
  for (int n = 0; n < b.sequence_count; n++) compare(&c, &b.sequences[n], is_bidirectional);
  run_batch(&b, expected_cache, next_threads(), false);
  run_batch(&b, expected_cache, next_threads(), true);
  release_all();
}

static void check_case(Case c) { check_direction(c, false); }

static const Case BIDIRECTIONAL_CASES[] = {
    {32, 2, 1, 0, {{0, 1}, {0, 50}, {0, 16}, {0, 7}}, false},
    {5, 3, 1, 0, {{0, 3}, {0, 18}}, true},  // With no RoPE, a head's size may be odd.
    {3, 1, 1, 0, {{0, 270}, {0, 2}}, false},  // Two segments, which threads split.
};

static const Case CASES[] = {
    {2, 1, 1, 0, {{0, 1}}, false},
    {2, 1, 1, 0, {{15, 1}}, false},  // The last value of the cache.
    {66, 2, 1, 0, {{0, 16}}, false},
    {64, 1, 3, 0, {{1100, 1}}, false},  // One decode, which threads split.
    {64, 5, 8, 0, {{1100, 3}}, false},  // With SMALL_LIMITS, waves of 2, 2 and 1 KV heads.
    {256, 1, 2, 0, {{255, 2}, {0, 3}}, false},
    {10, 2, 3, 0, {{255, 1}, {0, 37}, {256, 1}, {505, 18}}, false},
    {6, 1, 1, 0, {{0, 150}, {770, 1}}, false},
    {4, 1, 64, 0, {{255, 2}, {0, 2}}, false},  // A group larger than a tile.
    {4, 2, 49, 20, {{270, 2}}, false},
    {18, 1, 1, 1, {{250, 12}, {0, 3}}, false},
    {8, 2, 1, 3, {{240, 50}}, false},  // Rows of one block that see different segments.
    {12, 1, 5, 256, {{505, 12}, {255, 2}}, false},
    {14, 1, 2, 300, {{800, 20}, {1300, 1}}, false},
    {20, 1, 4, 0, {{700, 3}, {0, 9}}, true},
    {2, 1, 1, 0, {{131071, 1}}, false},
};

void check_attention(void) {
  for (int n = 0; n < COUNT(CASES); n++) check_case(CASES[n]);
  for (int n = 0; n < COUNT(BIDIRECTIONAL_CASES); n++)
    check_direction(BIDIRECTIONAL_CASES[n], true);
  // Every remainder of the widest block of columns, and then a sample of the larger sizes.
  for (int size = 2; size <= 256; size += size < 64 ? 2 : 2 * between(1, 15)) {
    int group = between(1, size <= 16 ? 64 : 7), window = PICK(0, between(1, 20));
    check_case((Case){size, 1, group, window, {{between(0, 18), between(1, 2)}}, false});
  }
  for (int n = 0; n < 4; n++) {
    Case c = {2 * between(1, 12), between(1, 3), between(1, 8), .window = PICK(0, 0, 77, 290)};
    for (int s = between(0, MAX_SEQUENCES - 1); s >= 0; s--)
      c.lengths[s] = (Lengths){between(0, 600), PICK(1, 1, 2, 7)};
    check_case(c);
  }
}
