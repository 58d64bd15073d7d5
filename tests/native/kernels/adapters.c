// Makes LoRA adapters in the layout that arriero.h describes.
#include "adapters.h"

static size_t b_index(int rank, int row, int r) {
  int lanes = arriero_panel_rows(kernels);
  return ((size_t)(row / lanes) * rank + r) * lanes + row % lanes;
}

static Lora random_lora(Matrix matrix) {
  int rank = PICK(0, 1, 4, 16, between(2, MOST_RANK)), lanes = arriero_panel_rows(kernels);
  if (!rank) return (Lora){0};
  uint16_t *a = allocate(2 * rank * padded(matrix.columns));
  uint16_t *b = allocate(2 * rank * ((matrix.rows + lanes - 1) / lanes * lanes));
  for (int r = 0; r < rank; r++) {
    for (int n = 0; n < matrix.columns; n++)
      a[r * padded(matrix.columns) + n] = to_half(uniform(-1, 1));
    for (int row = 0; row < matrix.rows; row++) b[b_index(rank, row, r)] = to_half(uniform(-1, 1));
  }
  return (Lora){a, b, rank};
}

const Lora **random_adapters(const Linear *op, int tokens) {
  Lora *tables[4] = {NULL};
  for (int n = 1; n < COUNT(tables); n++) {
    tables[n] = allocate(sizeof(Lora) * (op->first_part + op->part_count));
    for (int part = 0; part < op->part_count; part++)
      tables[n][op->first_part + part] = random_lora(op->parts[part]);
  }
  const Lora **adapters = allocate(sizeof *adapters * tokens);
  for (int row = 0, n = between(0, 3); row < tokens; n++)
    for (int left = PICK(1, 2, 15, 70); left && row < tokens; left--)
      adapters[row++] = tables[n % COUNT(tables)];
  return adapters;
}

Step step_with(const Lora *const *adapters, int tokens) {
  LoraRun runs[tokens];
  int count = 0;
  for (int row = 0; adapters && row < tokens; row++) {
    if (!adapters[row]) continue;
    if (!row || adapters[row] != adapters[row - 1])
      runs[count++] = (LoraRun){adapters[row], row, 0};
    runs[count - 1].count++;
  }
  if (!count) return (Step){.token_count = tokens};
  return (Step){tokens, .lora_runs = duplicate(runs, sizeof *runs * count), count};
}

void shrink_exactly(const Lora *lora, const double *x, int columns, Weight *shrunk) {
  for (int r = 0; r < lora->rank; r++) {
    shrunk[r] = (Weight){0};
    for (int n = 0; n < columns; n++) {
      double term = from_half(lora->a[r * padded(columns) + n]) * x[n];
      shrunk[r].value += term;
      shrunk[r].size += fabs(term);
    }
  }
}

Weight expanded(const Lora *lora, const Weight *shrunk, int row) {
  Weight sum = {0};
  for (int r = 0; r < lora->rank; r++) {
    double b = from_half(lora->b[b_index(lora->rank, row, r)]);
    sum.value += b * shrunk[r].value;
    sum.size += fabs(b) * shrunk[r].size;
  }
  return sum;
}
