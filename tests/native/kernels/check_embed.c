// Packing and embedding give back every weight of every type.
#include "weights.h"

static void check_table(const Layout *layout, int rows, int columns) {
  describe("embed %s [%d, %d]", layout->name, rows, columns);
  Weights table = random_weights(layout, rows, columns, RANDOM_BYTES);
  int count = rows + between(0, 9);
  int32_t *tokens = allocate(sizeof *tokens * count);
  for (int n = 0; n < count; n++) tokens[n] = n < rows ? rows - 1 - n : between(0, rows - 1);
  Embed op = {table.matrix, random_tensor(count, columns, 1), NULL};
  run_op(OP_EMBED, &op, &(Step){.token_count = count, .tokens = tokens}, next_threads());
  for (int row = 0; row < count; row++) {
    for (int n = 0; n < columns; n++) {
      Weight weight = table.weights[tokens[row] * columns + n];
      double bound = table.is_quantized ? 0x1p-23 * weight.size : 0;
      require_close(row_at(op.output, row)[n], weight.value, bound, row, n);
    }
  }
  // With ids in place of the step's tokens, the same rows are added.
  Tensor before = random_tensor(count, columns, 1);
  Embed add = {table.matrix, copy_rows(before, 0, count), tokens};
  run_op(OP_EMBED, &add, &(Step){.token_count = count}, 1);
  for (int row = 0; row < count; row++) {
    for (int n = 0; n < columns; n++) {
      float sum = row_at(before, row)[n] + row_at(op.output, row)[n];
      require_close(row_at(add.output, row)[n], sum, 0, row, n);
    }
  }
  require_zero_padding(op.output, count);
  require_zero_padding(add.output, count);
  release_all();
}

void check_embed(void) {
  for (const Layout *layout = LAYOUTS; layout < LAYOUTS + LAYOUT_COUNT; layout++) {
    int unit = layout->weights;
    check_table(layout, 1, unit);
    for (int n = 0; n < 3; n++) check_table(layout, between(2, 40), unit * between(1, 520 / unit));
    REQUIRE(unit == 1 || !arriero_packed_bytes(kernels, layout->type, 1, unit + unit / 2),
            "a row with half a block is accepted");
    // Llama 405B's LM head, which is over 4 GiB in the wider types.
    REQUIRE(arriero_packed_bytes(kernels, layout->type, 128256, 16384) ==
                (size_t)128256 * 16384 / unit * layout->bytes,
            "a large matrix changes size when packed");
  }
  REQUIRE(!arriero_packed_bytes(kernels, 10, 1, 256), "Q2_K is accepted");
}
