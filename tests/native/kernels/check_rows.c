// The operations on single rows: the norms, angles, RoPE and the selection of outputs.
#include "harness.h"

static void check_head_norm(int tokens, int heads, int size) {
  describe("head norm of %d tokens, %d heads of %d", tokens, heads, size);
  Tensor before = random_tensor(tokens, heads * size, PICK(1, 3000) * 1e-3);
  float *weight = allocate(sizeof(float) * padded(size));
  for (int n = 0; n < size; n++) weight[n] = uniform(-2, 2);
  HeadNorm op = {copy_rows(before, 0, tokens), {weight, 1e-6f}, size};
  run_op(OP_HEAD_NORM, &op, &(Step){.token_count = tokens}, next_threads());
  for (int row = 0; row < tokens; row++) {
    for (int first = 0; first < before.width; first += size) {
      const float *x = row_at(before, row) + first;
      double squares = 0;
      for (int n = 0; n < size; n++) squares += (double)x[n] * x[n];
      for (int n = 0; n < size; n++) {
        double y = x[n] / sqrt(squares / size + op.norm.epsilon) * weight[n];
        require_close(row_at(op.heads, row)[first + n], y, 1e-6 * fabs(y), row, first + n);
      }
    }
  }
  require_zero_padding(op.heads, tokens);
}

static void check_layer_norm(int tokens, int width) {
  describe("layer norm of %d tokens of %d", tokens, width);
  Tensor before = random_tensor(tokens, width, PICK(1, 3000) * 1e-3);
  Tensor weight = random_tensor(1, width, 2), bias = random_tensor(1, width, 1);
  for (int n = 0; n < width; n++) before.data[n] += 10;  // A mean far above the spread.
  LayerNorm op = {copy_rows(before, 0, tokens), duplicate(weight.data, 4 * padded(width)),
                  duplicate(bias.data, 4 * padded(width)), 1e-7f};
  run_op(OP_LAYER_NORM, &op, &(Step){.token_count = tokens}, next_threads());
  for (int row = 0; row < tokens; row++) {
    const float *x = row_at(before, row);
    double mean = 0, size = 0, variance = op.epsilon;
    for (int n = 0; n < width; n++) mean += (double)x[n] / width, size = fmax(size, fabs(x[n]));
    for (int n = 0; n < width; n++) variance += (x[n] - mean) * (x[n] - mean) / width;
    for (int n = 0; n < width; n++) {
      double factor = op.weight[n] / sqrt(variance), y = (x[n] - mean) * factor + op.bias[n];
      require_close(row_at(op.rows, row)[n], y, 1e-6 * (size * fabs(factor) + 1), row, n);
    }
  }
  require_zero_padding(op.rows, tokens);
}

static Tensor check_angles(int tokens, int size) {
  describe("angles of %d tokens, heads of %d", tokens, size);
  int pairs = size / 2, span_count = 0;
  double *frequencies = allocate(sizeof(double) * pairs);
  for (int n = 0; n < pairs; n++) frequencies[n] = pow(500000, -(double)n / pairs);
  Span spans[tokens];
  for (int row = 0; row < tokens; row += spans[span_count++].count) {
    int count = smaller(PICK(1, 1, 5, 30), tokens - row);
    spans[span_count] = (Span){row, count, PICK(0, 17, 131071, 1 << 24), 0};
  }
  Step step = {tokens, span_count, .spans = duplicate(spans, sizeof(Span) * span_count)};
  Angles op = {frequencies, new_tensor(tokens, size), uniform(1, 1.4)};
  run_op(OP_ANGLES, &op, &step, next_threads());
  for (const Span *span = spans; span < spans + span_count; span++) {
    for (int t = 0, row = span->first_row; t < span->count; t++, row++) {
      for (int n = 0; n < size; n++) {
        double angle = (span->position + t) * frequencies[n % pairs];
        double y = op.scale * (n < pairs ? cos(angle) : sin(angle));
        require_close(row_at(op.output, row)[n], y, 2e-7, row, n);
      }
    }
  }
  require_zero_padding(op.output, tokens);
  return op.output;
}

static void compare_rotation(const Rope *op, Tensor before, Tensor after, int tokens) {
  int size = op->angles.width, pairs = size / 2;
  for (int row = 0; row < tokens; row++) {
    const float *x = row_at(before, row), *y = row_at(after, row);
    for (int n = 0; n < before.width / 2; n++) {
      int pair = n % pairs, a = op->interleaved ? 2 * n : n / pairs * size + pair;
      int b = a + (op->interleaved ? 1 : pairs);
      double cosine = row_at(op->angles, row)[pair], sine = row_at(op->angles, row)[pairs + pair];
      require_close(y[a], x[a] * cosine - x[b] * sine, 3e-7, row, a);
      require_close(y[b], x[b] * cosine + x[a] * sine, 3e-7, row, b);
    }
  }
  require_zero_padding(after, tokens);
}

static void check_rope(int tokens, int heads, Tensor angles, bool interleaved) {
  describe("RoPE of %d tokens, heads of %d, interleaved %d", tokens, angles.width, interleaved);
  Tensor queries = random_tensor(tokens, heads * between(1, 3) * angles.width, 1);
  Tensor keys = random_tensor(tokens, heads * angles.width, 1);
  Rope op = {copy_rows(queries, 0, tokens), copy_rows(keys, 0, tokens), angles, interleaved};
  run_op(OP_ROPE, &op, &(Step){.token_count = tokens}, next_threads());
  compare_rotation(&op, queries, op.queries, tokens);
  compare_rotation(&op, keys, op.keys, tokens);
}

static bool holds(LoraRun run, int row) {
  return run.first_row <= row && row < run.first_row + run.count;
}

// A head norm follows, to show which rows a later operation runs on.
static void check_selection(int tokens, int percent) {
  describe("selection of %d%% of %d tokens", percent, tokens);
  int32_t rows[tokens], count = 0;
  for (int row = 0; row < tokens; row++)
    if (between(0, 99) < percent) rows[count++] = row;
  Tensor before[2], marks = random_tensor(tokens, 1, 1);
  SelectOutputs select;
  for (int n = 0; n < 2; n++) {
    before[n] = random_tensor(tokens, between(1, 100), 1);
    select.tensors[n] = copy_rows(before[n], 0, tokens);
  }
  HeadNorm erase = {marks, {allocate(sizeof(float) * GROUP), 1}, 1};
  Op ops[] = {{OP_SELECT_OUTPUTS, &select}, {OP_HEAD_NORM, &erase}};
  Step step = {tokens, .output_count = count, .output_rows = duplicate(rows, 4 * count)};
  // Two adapters, with rows of the base model between them.
  LoraRun runs[] = {{NULL, 0, tokens / 3}, {NULL, tokens / 2, tokens - tokens / 2}};
  step.lora_runs = duplicate(runs, sizeof runs);
  step.lora_run_count = COUNT(runs);
  Runtime *runtime = arriero_create(kernels, 2);
  REQUIRE(runtime && !arriero_run(runtime, ops, COUNT(ops), &step), "arriero_run failed");
  arriero_destroy(runtime);
  for (int row = 0; row < count; row++)
    for (int n = 0; n < COUNT(runs); n++)
      REQUIRE(holds(step.lora_runs[n], row) == holds(runs[n], rows[row]), "row %d's adapter", row);
  for (int row = 0; row < count; row++)
    for (int n = 0; n < 2; n++)
      require_same_bits(copy_rows(select.tensors[n], row, 1), before[n], rows[row], 1);
  for (int row = 0; row < tokens; row++)
    REQUIRE((*row_at(marks, row) == 0) == (row < count), "a later operation is wrong at %d", row);
}

void check_rows(void) {
  const int sizes[] = {2, 6, 16, 30, 64, 80, 128, 254, 256};
  for (int n = 0; n < COUNT(sizes); n++) {
    int tokens = n ? between(2, 50) : 1, heads = between(1, 3);
    check_head_norm(tokens, heads, sizes[n]);
    check_layer_norm(tokens, heads * sizes[n] - n % 2);
    Tensor angles = check_angles(tokens, sizes[n]);
    check_rope(tokens, heads, angles, false);
    check_rope(tokens, heads, angles, true);
    check_selection(tokens, (int[]){100, 0, 30}[n % 3]);
    release_all();
  }
}
