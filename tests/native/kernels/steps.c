// Makes and compares tensors, and runs one operation on them.
#include "harness.h"

enum { MANY_THREADS = 64 };

static Runtime *large_runtime;

Tensor new_tensor(int rows, int width) {
  int stride = padded(width) + ROW_SLACK;
  return (Tensor){allocate(sizeof(float) * rows * stride), width, stride};
}

Tensor random_tensor(int rows, int width, double largest) {
  Tensor tensor = new_tensor(rows, width);
  for (int row = 0; row < rows; row++)
    for (int n = 0; n < width; n++) row_at(tensor, row)[n] = uniform(-largest, largest);
  return tensor;
}

Tensor copy_rows(Tensor tensor, int first, int count) {
  tensor.data = duplicate(row_at(tensor, first), sizeof(float) * count * tensor.stride);
  return tensor;
}

// The next operation reads the padding, and counts on its zeros.
void require_zero_padding(Tensor tensor, int rows) {
  for (int row = 0; row < rows; row++)
    for (int n = tensor.width; n < tensor.stride; n++)
      REQUIRE(row_at(tensor, row)[n] == 0, "the padding at [%d, %d] is not 0", row, n);
}

void require_same_bits(Tensor part, Tensor whole, int first, int count) {
  for (int row = 0; row < count; row++)
    REQUIRE(!memcmp(row_at(part, row), row_at(whole, first + row), sizeof(float) * whole.width),
            "the bits of row %d differ", first + row);
}

int next_threads(void) {
  static unsigned turn;
  return (int[]){2, 3, 7, MANY_THREADS, 2}[turn++ % 5];
}

// A new runtime has only the scratch memory that this operation asks for, so an overrun shows.
// The largest is kept, as it is slow to start, and so it runs on stale scratch memory.
void run_op(OpKind kind, const void *arguments, const Step *step, int threads) {
  bool is_large = threads == MANY_THREADS;
  Runtime *runtime = is_large && large_runtime ? large_runtime : arriero_create(kernels, threads);
  REQUIRE(runtime, "cannot start %d threads", threads);
  REQUIRE(!arriero_run(runtime, &(Op){kind, arguments}, 1, step), "arriero_run failed");
  if (is_large) large_runtime = runtime;
  else arriero_destroy(runtime);
}

void close_runtimes(void) {
  if (large_runtime) arriero_destroy(large_runtime);
}
