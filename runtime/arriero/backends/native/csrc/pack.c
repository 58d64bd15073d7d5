// Reorders GGUF weights into the panels that formats.h describes.
#include <string.h>

#include "formats.h"

int32_t arriero_panel_rows(const Kernels *kernels) { return kernels->lanes; }

size_t arriero_packed_bytes(const Kernels *kernels, int32_t type, int32_t rows, int32_t columns) {
  int weights = format_of(type).weights;
  if (!weights || rows < 1 || columns < 1 || (!is_float(type) && columns % weights)) return 0;
  return divide_up(rows, kernels->lanes) * panel_bytes(type, columns, kernels->lanes);
}

// Q5_0 and Q5_1 keep weight n's fifth bit at bit n. This moves it to the byte of weight n's place
// in its word, so that one shift and one mask serve the four weights of a word.
static void spread_fifth_bits(uint8_t *word) {
  uint32_t bits, spread = 0;
  memcpy(&bits, word, 4);
  for (int k = 0; k < 8; k++) spread |= ((bits >> 4 * k & 15) * 0x00204081 & 0x01010101) << k;
  memcpy(word, &spread, 4);
}

static void pack_block(WeightType type, const uint8_t *block, uint8_t *packed, int lane,
                       int lanes) {
  Format format = format_of(type);
  const uint8_t *words = block + (format.halves_last ? 0 : 2 * format.halves);
  const uint8_t *halves = block + (format.halves_last ? 4 * format.words : 0);
  for (int n = 0; n < format.words; n++) memcpy(packed + 4 * (n * lanes + lane), words + 4 * n, 4);
  if (type == Q5_0 || type == Q5_1) spread_fifth_bits(packed + 4 * lane);
  packed += 4 * format.words * lanes;
  for (int n = 0; n < format.halves; n++)
    memcpy(packed + 2 * (n * lanes + lane), halves + 2 * n, 2);
}

void arriero_pack(const Kernels *kernels, int32_t type, int32_t rows, int32_t columns,
                  const uint8_t *source, uint8_t *packed) {
  int lanes = kernels->lanes;
  size_t size = block_bytes(type), row_bytes = columns * size / format_of(type).weights;
  for (int first = 0; first < rows; first += lanes) {
    for (size_t offset = 0; offset < row_bytes; offset += size, packed += size * lanes) {
      for (int lane = 0; lane < lanes; lane++) {
        // Rows past the end are zeros, and so are the columns that complete a block of floats.
        size_t present = first + lane < rows ? MIN(size, row_bytes - offset) : 0;
        const uint8_t *block = present ? source + (first + lane) * row_bytes + offset : source;
        uint8_t padded[256];
        if (present < size) block = memcpy(memset(padded, 0, size), block, present);
        pack_block(type, block, packed, lane, lanes);
      }
    }
  }
}
