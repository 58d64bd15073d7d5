// Linear layers against sums in double precision, of inputs rounded to int8 as the library's are.
#include "adapters.h"

// Of the sum of the terms' sizes. It allows for float32's rounding, and nothing else.
static const double TOLERANCE = 1e-6;

typedef struct {
  const Layout *layouts[MAX_PARTS];
  int parts, mode, tokens, columns, most_rows;
  int fill;  // Unless it is RANDOM_BYTES, each input is also the largest of its group.
  bool has_norm, has_bias, has_adapters, is_wide;
} Case;

typedef struct {
  double value, bound;
} Expected;

static int outputs_of(const Linear *op) { return op->mode == LINEAR_SWIGLU ? 1 : op->part_count; }

// After the norm, no value is near a tie between two quants, so float32 rounds it as double does.
static Tensor make_input(const Case *c, const float *norm) {
  Tensor input = new_tensor(c->tokens, c->columns);
  for (int row = 0; row < c->tokens; row++) {
    double loudness = PICK(1, 30, 1000) * 1e-5;
    for (int first = 0; first < c->columns; first += GROUP) {
      int count = smaller(GROUP, c->columns - first), largest = between(0, count - 1);
      double step = between(0, 20) ? loudness * uniform(0.2, 1) : 0;
      for (int n = 0; n < count; n++) {
        double steps = between(-126, 126) + uniform(-0.45, 0.45);
        if (n == largest) steps = PICK(-127, 127);
        if (c->fill != RANDOM_BYTES) steps = row == 0 ? 127 : row == 1 ? -127 : PICK(-127, 127);
        row_at(input, row)[first + n] = steps * step / (norm ? norm[first + n] : 1);
      }
    }
  }
  return input;
}

static void prepare_input(const Linear *op, int row, double *exact, double *rounded) {
  const float *x = row_at(op->input, row);
  int width = op->input.width;
  double squares = 0;
  for (int n = 0; n < width; n++) squares += (double)x[n] * x[n];
  double rms = sqrt(squares / width + op->norm.epsilon);
  for (int n = 0; n < width; n++)
    exact[n] = op->norm.weight ? x[n] / rms * op->norm.weight[n] : x[n];
  for (int first = 0; first < width; first += GROUP) {
    int end = smaller(first + GROUP, width);
    double step = 0;
    for (int n = first; n < end; n++) step = fmax(step, fabs(exact[n]) / 127);
    for (int n = first; n < end; n++) rounded[n] = step ? rint(exact[n] / step) * step : 0;
  }
}

// One token's input to one part.
typedef struct {
  const double *x;
  double error;  // In each value, from rounding that the reference does not repeat.
  Lora lora;
  Weight shrunk[MOST_RANK];
} Input;

static Input input_of(const Linear *op, const Weights *parts, int part, const Lora *adapter,
                      const double *exact, const double *rounded) {
  bool is_wide = op->wide_input && op->parts[part].type == Q8_0;
  Input input = {.x = parts[part].is_quantized && !is_wide ? rounded : exact};
  for (int n = 0; is_wide && n < op->input.width; n++)
    input.error = fmax(input.error, fabs(exact[n]) * 0.51 / (127 * 256));
  if (adapter) input.lora = adapter[op->first_part + part];
  shrink_exactly(&input.lora, exact, op->input.width, input.shrunk);
  return input;
}

static Expected product(const Weights *w, int row, const Input *input) {
  const double *x = input->x;
  const Weight *weights = w->weights + row * w->matrix.columns;
  double sum = w->matrix.bias ? w->matrix.bias[row] : 0, size = fabs(sum), error = 0;
  for (int n = 0; n < w->matrix.columns; n++) {
    sum += weights[n].value * x[n];
    size += weights[n].size * fabs(x[n]);
    error += weights[n].size * input->error;
  }
  Weight change = expanded(&input->lora, input->shrunk, row);
  return (Expected){sum + change.value, TOLERANCE * (size + change.size) + error};
}

// GELU's slope is at most 1.13.
static Expected gelu(Expected y, LinearMode mode) {
  double x = y.value, u = sqrt(2 / acos(-1)) * (x + 0.044715 * x * x * x);
  double value = x / 2 * (1 + (mode == LINEAR_GELU_ERF ? erf(x / sqrt(2)) : tanh(u)));
  return (Expected){value, 1.13 * y.bound + TOLERANCE * fabs(x)};
}

// SiLU's slope is at most 1.1.
static Expected swiglu(Expected gate, Expected up) {
  double silu = gate.value / (1 + exp(-gate.value)), value = silu * up.value;
  double bound = 1.1 * gate.bound * (fabs(up.value) + up.bound) + fabs(silu) * up.bound;
  return (Expected){value, bound + TOLERANCE * fabs(value)};
}

static void compare(const Linear *before, const Linear *after, const Weights *parts,
                    const Lora **adapters, int tokens) {
  double *exact = allocate(8 * before->input.width), *rounded = allocate(8 * before->input.width);
  for (int row = 0; row < tokens; row++) {
    prepare_input(before, row, exact, rounded);
    Input inputs[MAX_PARTS];
    for (int part = 0; part < before->part_count; part++)
      inputs[part] = input_of(before, parts, part, adapters ? adapters[row] : NULL, exact, rounded);
    for (int part = 0; part < outputs_of(before); part++) {
      for (int n = 0; n < parts[part].matrix.rows; n++) {
        Expected y = product(&parts[part], n, &inputs[part]);
        if (before->mode == LINEAR_SWIGLU) y = swiglu(y, product(&parts[1], n, &inputs[1]));
        if (before->mode >= LINEAR_GELU_ERF) y = gelu(y, before->mode);
        double old = before->mode == LINEAR_ADD ? row_at(before->outputs[part], row)[n] : 0;
        require_close(row_at(after->outputs[part], row)[n], y.value + old,
                      y.bound + TOLERANCE * fabs(old), row, n);
      }
    }
  }
  for (int part = 0; part < outputs_of(after); part++)
    require_zero_padding(after->outputs[part], tokens);
}

// Runs some of the tokens as a step of their own, on copies of their rows.
static Linear run_rows(Linear op, const Lora **adapters, int first, int count, int threads) {
  op.input = copy_rows(op.input, first, count);
  for (int n = 0; n < outputs_of(&op); n++) op.outputs[n] = copy_rows(op.outputs[n], first, count);
  Step step = step_with(adapters ? adapters + first : NULL, count);
  run_op(OP_LINEAR, &op, &step, threads);
  return op;
}

static void check_same_in_steps(const Linear *op, const Linear *whole, const Lora **adapters,
                                int tokens) {
  int threads = next_threads();
  for (int first = 0, count; first < tokens; first += count) {
    count = smaller(PICK(1, between(1, tokens), tokens), tokens - first);
    Linear step = run_rows(*op, adapters, first, count, threads);
    for (int n = 0; n < outputs_of(op); n++)
      require_same_bits(step.outputs[n], whole->outputs[n], first, count);
  }
}

// One bad value spoils all of its token's outputs, and none of the next token's.
static void check_not_finite(const Linear *op, const Linear *whole, const Lora **adapters,
                             int tokens) {
  const float values[] = {NAN, INFINITY, -INFINITY};
  int count = smaller(tokens, 2);
  Linear broken = *op;
  broken.input = copy_rows(op->input, 0, count);
  float value = broken.input.data[between(0, op->input.width - 1)] = values[between(0, 2)];
  broken = run_rows(broken, adapters, 0, count, 1);
  for (int part = 0; part < outputs_of(op); part++) {
    Tensor output = broken.outputs[part];
    for (int n = 0; n < output.width; n++)
      REQUIRE(!isfinite(output.data[n]), "an input of %g gives %g", value, output.data[n]);
    require_same_bits(copy_rows(output, 1, count - 1), whole->outputs[part], 1, count - 1);
  }
}

static float *random_factors(int count) {
  float *factors = allocate(sizeof(float) * padded(count));
  for (int n = 0; n < count; n++) factors[n] = PICK(-1, 1) * uniform(0.5, 1.5);
  return factors;
}

static void check_case(Case c) {
  describe("linear %s, %d parts, mode %d, %d tokens, %d columns, fill %d, norm %d, bias %d, "
           "adapters %d, wide %d",
           c.layouts[0]->name, c.parts, c.mode, c.tokens, c.columns, c.fill, c.has_norm,
           c.has_bias, c.has_adapters, c.is_wide);
  Norm norm = {c.has_norm ? random_factors(c.columns) : NULL, 1e-5f};
  Linear op = {make_input(&c, norm.weight), norm, c.mode, .part_count = c.parts,
               .first_part = between(0, 5), .wide_input = c.is_wide};
  Weights parts[MAX_PARTS];
  for (int n = 0; n < c.parts; n++) {
    int rows = n && c.mode == LINEAR_SWIGLU ? op.parts[0].rows : between(1, c.most_rows);
    parts[n] = random_weights(c.layouts[n], rows, c.columns, c.fill);
    if (c.has_bias) parts[n].matrix.bias = random_factors(rows);
    op.parts[n] = parts[n].matrix;
    if (n < outputs_of(&op)) op.outputs[n] = random_tensor(c.tokens, rows, 1);
  }
  const Lora **adapters = c.has_adapters ? random_adapters(&op, c.tokens) : NULL;
  Linear whole = run_rows(op, adapters, 0, c.tokens, 1);
  compare(&op, &whole, parts, adapters, c.tokens);
  check_same_in_steps(&op, &whole, adapters, c.tokens);
  check_not_finite(&op, &whole, adapters, c.tokens);
  release_all();
}

static Case plain_case(const Layout *layout, int tokens, int columns, int most_rows) {
  columns = (columns + layout->weights - 1) / layout->weights * layout->weights;
  return (Case){{layout, layout, layout}, 1, LINEAR_STORE, tokens, columns, most_rows, RANDOM_BYTES,
                .has_norm = false};
}

static Case in_mode(Case c, LinearMode mode) {
  c.mode = mode;
  c.parts = mode == LINEAR_SWIGLU ? 2 : between(1, MAX_PARTS);
  c.has_norm = between(0, 1);
  c.has_bias = between(0, 1);
  return c;
}

void check_linear(void) {
  for (const Layout *layout = LAYOUTS; layout < LAYOUTS + LAYOUT_COUNT; layout++) {
    check_case(plain_case(layout, 1, 1, 1));
    check_case(plain_case(layout, between(65, 150), between(1, 100), 19));  // Several tiles.
    for (int mode = 0; mode < 3; mode++)
      check_case(in_mode(plain_case(layout, between(1, 9), between(1, 520), 40), mode));
    // The largest quants, and Q8_0's -128 and 127, come closest to overflowing an int16.
    for (int n = 0; n < 4 && layout->weights > 1; n++) {
      Case c = plain_case(layout, 3, 64, 5);
      c.fill = (int[]){0xff, 0x80, 0x7f, 0}[n];
      check_case(c);
    }
  }
  for (int n = 0; n < 12; n++) {
    Case c = in_mode(plain_case(LAYOUTS, between(1, 20), 256, 30), n % 3);
    c.parts = c.mode == LINEAR_SWIGLU ? 2 : MAX_PARTS;
    for (int part = 0; part < c.parts; part++) c.layouts[part] = &LAYOUTS[(n + 5 * part) % 11];
    check_case(c);
  }
  // So many rows that a task has several panels, and so many columns that a tile is small.
  check_case(in_mode(plain_case(&LAYOUTS[3], 2, 32, 3000), LINEAR_ADD));
  check_case(plain_case(&LAYOUTS[1], 35, 4201, 3));
  check_case(plain_case(&LAYOUTS[8], 35, 11008, 3));
}

void check_lora(void) {
  for (int n = 0; n < 24; n++) {
    int tokens = n % 4 ? between(1, 20) : between(65, 150);
    Case c = in_mode(plain_case(&LAYOUTS[n % 5], tokens, between(1, 130), 40), n % 3);
    c.has_adapters = true;
    check_case(c);
  }
  for (int mode = 0; mode < 3; mode++) {  // So many rows that a task has several panels.
    Case c = in_mode(plain_case(&LAYOUTS[3], 5, 32, 2000), mode);
    c.has_adapters = true;
    check_case(c);
  }
}

// What pooling models add: GELU, and inputs of 16 bits.
void check_wide(void) {
  const Layout *q8_0 = LAYOUTS;
  while (q8_0->type != Q8_0) q8_0++;
  for (int n = 0; n < 20; n++) {
    int tokens = n % 4 ? between(1, 23) : between(65, 150);
    Case c = in_mode(plain_case(q8_0, tokens, between(1, 200), 30), n % 5);
    c.layouts[1] = &LAYOUTS[n % 5];  // Another part may need the input in another form.
    c.is_wide = true;
    check_case(c);
  }
  for (int n = 0; n < 4; n++) {  // The largest products, and GELU where no rounding hides it.
    Case c = plain_case(q8_0, 13, 64, 5);
    c.fill = (int[]){0xff, 0x80, 0x7f, 0}[n];
    c.is_wide = true;
    check_case(c);
    check_case(in_mode(plain_case(LAYOUTS, 30, between(1, 20), 40), LINEAR_GELU_ERF + n % 2));
  }
  Case deep = plain_case(q8_0, 45, 7008, 3);  // So many columns that a tile is small.
  deep.is_wide = true;
  check_case(deep);
}
