// Looks tokens up in a packed matrix, so that a tied LM head needs no second copy.
#pragma once

#include "blocks.h"

// Dequantizes one lane of one group.
static void embed_group(WeightType type, const uint8_t *block, int g, int lane, float *output) {
  if (is_float(type)) {
    for (int n = 0; n < GROUP; n++) output[n] = decode_column(type, block, n)[lane];
    return;
  }
  Group group = decode_group(type, block, g);
  for (int n = 0; n < GROUP; n++) {
    uint8_t byte = group.quants[n / 4][lane] >> n % 4 * 8;
    output[n] = group.scale[n / 16][lane] * (int8_t)byte + group.offset[n / 16][lane];
  }
}

static void embed_rows(const Runtime *runtime, const void *job, int first, int end) {
  const Embed *op = job;
  WeightType type = op->table.type;
  int columns = op->table.columns, groups = format_of(type).weights / GROUP;
  for (int row = first; row < end; row++) {
    int token = (op->ids ? op->ids : runtime->step->tokens)[row];
    const uint8_t *panel = op->table.data + token / LANES * panel_bytes(type, columns, LANES);
    for (int g = 0; g * GROUP < columns; g++) {
      const uint8_t *block = panel + (size_t)(g / groups) * block_bytes(type) * LANES;
      float values[GROUP], *output = row_of(op->output, row) + g * GROUP;
      embed_group(type, block, g % groups, token % LANES, op->ids ? values : output);
      for (int n = 0; op->ids && n < GROUP; n++) output[n] += values[n];
    }
  }
}

static bool embed(Runtime *runtime, const void *arguments) {
  const Embed *op = arguments;
  for_ranges(runtime, embed_rows, op, runtime->rows, op->output.width);
  return true;
}
