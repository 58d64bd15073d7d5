// Makes random GGUF matrices, and packs them.
#include "weights.h"

// Some are zero, and those of the K types are often subnormal.
static void put_scale(uint8_t *at, double largest) {
  uint16_t bits = between(0, 30) ? to_half(uniform(-largest, largest)) : 0;
  memcpy(at, &bits, 2);
}

// The scales keep weights under about 1.
static void fill_block(const Layout *layout, uint8_t *block, int fill) {
  for (int n = 0; n < layout->bytes; n++) block[n] = fill < 0 ? between(0, 255) : fill;
  float value = uniform(-1, 1);
  switch (layout->type) {
    case F32: memcpy(block, &value, 4); break;
    case BF16: memcpy(block, (char *)&value + 2, 2); break;
    case F16: put_scale(block, 1); break;
    case Q8_0: put_scale(block, 1.0 / 128); break;
    case Q4_0: case Q5_0: put_scale(block, 1.0 / 16); break;
    case Q4_1: case Q5_1: put_scale(block, 1.0 / 32), put_scale(block + 2, 0.5); break;
    case Q4_K: case Q5_K: put_scale(block, 1.0 / 2048), put_scale(block + 2, 1.0 / 128); break;
    case Q6_K: put_scale(block + 208, 1.0 / 4096); break;
  }
}

Weights random_weights(const Layout *layout, int rows, int columns, int fill) {
  WeightType type = layout->type;
  size_t row_bytes = columns / layout->weights * layout->bytes;
  uint8_t *source = allocate(rows * row_bytes);
  Weight *weights = allocate(sizeof *weights * rows * columns), *next = weights;
  for (uint8_t *block = source; block < source + rows * row_bytes; block += layout->bytes) {
    fill_block(layout, block, fill);
    for (int n = 0; n < layout->weights; n++) *next++ = decode_weight(type, block, n);
  }

  size_t bytes = arriero_packed_bytes(kernels, type, rows, columns);
  REQUIRE(bytes, "arriero_packed_bytes refuses a valid shape");
  uint8_t *packed = memset(allocate(bytes), 0xff, bytes);  // What is left unwritten is NaN.
  int run = arriero_panel_rows(kernels) * PICK(1, 2, 1000);
  for (int first = 0; first < rows; first += run) {
    arriero_pack(kernels, type, smaller(run, rows - first), columns, source + first * row_bytes,
                 packed + arriero_packed_bytes(kernels, type, first, columns));
  }
  return (Weights){{packed, NULL, type, rows, columns}, weights, layout->weights > 1};
}
