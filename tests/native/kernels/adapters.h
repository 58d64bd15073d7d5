// Random LoRA adapters for a linear layer, and what they add to its outputs.
#pragma once

#include "weights.h"

// Each token's `LoraRun.parts`, which is null for the base model.
const Lora **random_adapters(const Linear *op, int tokens);

// A step of these tokens, with their runs. `adapters` may be null.
Step step_with(const Lora *const *adapters, int tokens);

// A x, for `expanded`.
void shrink_exactly(const Lora *lora, const double *x, int columns, Weight *shrunk);
// One row of B A x.
Weight expanded(const Lora *lora, const Weight *shrunk, int row);

enum { MOST_RANK = 37 };
