// What must hold of any sampler. The Python tests compare the draws with those of sampler.py.
#include <float.h>

#include "harness.h"

enum { SPREAD, TIES, FLAT, LAST_WINS, MASKED, HAS_NAN, HAS_INFINITY, HAS_MINUS_INFINITY, ROWS };
enum { DRAWS = 8 * ROWS };

// Python sends 0 for a temperature under MIN_TEMPERATURE.
static const float TEMPERATURES[] = {0, 1e-5f, 1e-3f, 0.7f, 1, 1, 2, 1e6f, FLT_MAX};
static const float TOP_PS[] = {1, 1, 1, 0.9999999f, 0.9f, 0.5f, 0.01f, 1e-30f};
static const float MIN_PS[] = {0, 0, 0, 1e-30f, 0.05f, 0.5f, 1};
#define ONE_OF(values) values[between(0, COUNT(values) - 1)]

// The padding is larger than any logit, so that reading it changes the result.
static Tensor make_logits(int size) {
  Tensor logits = random_tensor(ROWS, size, 8);
  for (int n = 0; n < size; n++) {
    row_at(logits, TIES)[n] = between(-9, -6);
    row_at(logits, FLAT)[n] = -3;
    if (n % 7) row_at(logits, MASKED)[n] = -FLT_MAX;
  }
  row_at(logits, LAST_WINS)[size - 1] = 9;
  row_at(logits, HAS_NAN)[PICK(0, size / 2, size - 1)] = NAN;
  row_at(logits, HAS_INFINITY)[PICK(0, size / 2, size - 1)] = INFINITY;
  row_at(logits, HAS_MINUS_INFINITY)[PICK(0, size / 2, size - 1)] = -INFINITY;
  for (int row = 0; row < ROWS; row++)
    for (int n = size; n < logits.stride; n++) row_at(logits, row)[n] = 100;
  return logits;
}

static int descending(const void *a, const void *b) {
  return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

// Tokens that tie at a filter's cut all pass it.
static void check_draw(const Draw *draw, const float *logits, const float *sorted, int size) {
  describe("sampling row %d of size %d, temperature %g, top-k %d, top-p %g, min-p %g, token %d",
           draw->row, size, draw->temperature, draw->top_k, draw->top_p, draw->min_p, draw->token);
  if (draw->row >= HAS_NAN) {
    REQUIRE(draw->token == -1, "a logit that is not finite goes unnoticed");
    return;
  }
  REQUIRE(0 <= draw->token && draw->token < size, "the token is not in the vocabulary");
  if (draw->temperature == 0) {
    int first = 0;
    while (logits[first] != sorted[0]) first++;
    REQUIRE(draw->token == first, "the first of the largest logits is %d", first);
    return;
  }
  double logit = logits[draw->token], peak = sorted[0], total = 0, above = 0;
  double least = sorted[0 < draw->top_k && draw->top_k < size ? draw->top_k - 1 : size - 1];
  REQUIRE(logit >= least, "the token is not in the top k");
  double weight = exp((logit - peak) / draw->temperature);
  for (int n = 0; draw->top_p < 1 && n < size && sorted[n] >= least; n++) {
    double other = exp((sorted[n] - peak) / draw->temperature);
    total += other;
    above += other > weight * (1 + 1e-6) ? other : 0;  // Closer weights may tie in float32.
  }
  REQUIRE(above <= draw->top_p * total * (1 + 1e-4), "the token is not in the nucleus");
  REQUIRE(weight >= draw->min_p * (1 - 1e-5) && weight > 1e-20, "the token is too unlikely");
}

static void check_size(int size) {
  Tensor logits = make_logits(size), sorted = copy_rows(logits, 0, HAS_NAN);
  for (int row = 0; row < HAS_NAN; row++) qsort(row_at(sorted, row), size, 4, descending);
  int count = size > 10000 ? 2 * ROWS : DRAWS;
  Draw *draws = allocate(sizeof(Draw) * count);
  for (int n = 0; n < count; n++) {
    draws[n] = (Draw){random_bits(), random_bits(), .row = n % ROWS, .token = -2};
    draws[n].temperature = n < ROWS ? 0 : ONE_OF(TEMPERATURES);
    draws[n].top_p = ONE_OF(TOP_PS);
    draws[n].min_p = ONE_OF(MIN_PS);
    draws[n].top_k = PICK(0, 0, 0, -1, 1, 2, 40, size - 1, size, INT32_MAX);
  }
  Draw *again = duplicate(draws, sizeof(Draw) * count);
  run_op(OP_SAMPLE, &(Sample){logits}, &(Step){ROWS, .draw_count = count, .draws = draws}, 1);
  Step step = {ROWS, .draw_count = count, .draws = again};
  run_op(OP_SAMPLE, &(Sample){logits}, &step, next_threads());
  for (int n = 0; n < count; n++) {
    int row = draws[n].row;
    check_draw(&draws[n], row_at(logits, row), row < HAS_NAN ? row_at(sorted, row) : NULL, size);
    REQUIRE(again[n].token == draws[n].token, "more threads draw %d", again[n].token);
  }
  release_all();
}

// Each filter is set to cut between three tokens that tie and a fourth that is nearly as likely.
static void check_cut(int top_k, float top_p, float min_p) {
  describe("sampling at the cut of top-k %d, top-p %g, min-p %g", top_k, top_p, min_p);
  Tensor logits = random_tensor(1, 777, 1);
  const int best[] = {3, 200, 776};
  for (int n = 0; n < COUNT(best); n++) logits.data[best[n]] = 2;
  logits.data[100] = 1.999f;
  Draw *draws = allocate(sizeof(Draw) * DRAWS);
  for (int n = 0; n < DRAWS; n++) draws[n] = (Draw){1, n, 0.05f, top_p, min_p, .top_k = top_k};
  run_op(OP_SAMPLE, &(Sample){logits}, &(Step){1, .draw_count = DRAWS, .draws = draws}, 3);
  int others = DRAWS;
  for (int n = 0; n < COUNT(best); n++) {
    int times = 0;
    for (int d = 0; d < DRAWS; d++) times += draws[d].token == best[n];
    REQUIRE(times >= DRAWS / 8, "token %d is drawn only %d times", best[n], times);
    others -= times;
  }
  REQUIRE(!others, "%d draws are beyond the cut", others);
  release_all();
}

void check_sampling(void) {
  const int sizes[] = {1, 2, 3, 15, 17, 32, 255, 256, 257, 513, 1000, 4099, 20011};
  for (int n = 0; n < COUNT(sizes); n++) check_size(sizes[n]);
  check_cut(3, 1, 0);
  check_cut(0, 0.75f, 0);
  check_cut(0, 1, 0.99f);
}
