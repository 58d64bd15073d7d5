// The library's interface. library.py mirrors these types for ctypes.
//
// A model is a list of operations, which Python builds once. `arriero_run` executes the list on one
// step's tokens. The caller owns all memory that is named here, and has checked its shapes.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define ARRIERO_API __attribute__((visibility("default")))

enum {
  GROUP = 32,         // Columns that share one activation scale. Widths are padded to this.
  ROW_SLACK = 16,     // Floats after a tensor's padded row, which a vector load may touch.
  PAGE_TOKENS = 16,   // Tokens in one page of the KV cache.
  EXTENT_PAGES = 16,  // Consecutive pages of one head that are adjacent in memory.
  CACHE_SLACK = 64,   // Values after the KV cache, which a vector load may touch.
  MAX_PARTS = 3,
};

// ggml's numbers for them.
typedef enum {
  F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
  Q4_K = 12, Q5_K = 13, Q6_K = 14, BF16 = 30,
} WeightType;

// [rows, stride] floats, zeroed at first. `stride` is `width` padded to GROUP, plus ROW_SLACK.
typedef struct {
  float *data;
  int32_t width, stride;
} Tensor;

// Weights from `arriero_pack`. `bias` is null, or `rows` floats padded with zeros to GROUP.
typedef struct {
  const uint8_t *data;
  const float *bias;
  int32_t type, rows, columns;
} Matrix;

// RMSNorm. `weight` is padded with zeros to GROUP.
typedef struct {
  const float *weight;
  float epsilon;
} Norm;

// output = the table's row for each token. With `ids`, output += its row ids[n] for token n.
typedef struct {
  Matrix table;
  Tensor output;
  const int32_t *ids;
} Embed;

typedef enum {
  LINEAR_STORE,      // outputs[n] = parts[n] x
  LINEAR_ADD,        // outputs[n] += parts[n] x
  LINEAR_SWIGLU,     // outputs[0] = silu(parts[0] x) * (parts[1] x)
  LINEAR_GELU_ERF,   // outputs[n] = gelu(parts[n] x)
  LINEAR_GELU_TANH,  // The same, with the approximation by tanh.
} LinearMode;

// Multiplies one input by several matrices. The input is normalized first if `norm` has a weight.
typedef struct {
  Tensor input;
  Norm norm;
  int32_t mode, part_count;
  Matrix parts[MAX_PARTS];
  Tensor outputs[MAX_PARTS];
  int32_t first_part;  // The parts of all earlier linear layers. It indexes `LoraRun.parts`.
  int32_t wide_input;  // Whether Q8_0 parts get the input in 16 bits, and not in 8.
} Linear;

// One adapter's change to one matrix, from W x to W x + B A x. Both are float16, padded with zeros.
typedef struct {
  const uint16_t *a;  // [rank, columns padded to GROUP]
  const uint16_t *b;  // [panel, rank, `arriero_panel_rows`]
  int32_t rank;       // 0 if the adapter leaves this matrix alone.
} Lora;

// Consecutive rows of a step that use one adapter.
typedef struct {
  const Lora *parts;
  int32_t first_row, count;
} LoraRun;

// LayerNorm of each row, in place. `weight` and `bias` are padded with zeros to GROUP.
typedef struct {
  Tensor rows;
  const float *weight, *bias;
  float epsilon;
} LayerNorm;

// Normalizes each head of a tensor in place.
typedef struct {
  Tensor heads;
  Norm norm;
  int32_t head_dim;
} HeadNorm;

// output = [scale * cos, scale * sin] of each token's position times each frequency.
typedef struct {
  const double *frequencies;
  Tensor output;
  float scale;
} Angles;

// Rotates each head in place. A pair is (2i, 2i + 1) if interleaved, or else (i, i + head_dim / 2).
typedef struct {
  Tensor queries, keys, angles;
  int32_t interleaved;
} Rope;

// Appends the keys and values to the cache, and attends.
typedef struct {
  Tensor queries, keys, values, output;
  // This layer's float16 [extent, KV head, page, 2, PAGE_TOKENS * head_dim]. A page has its keys
  // as [head_dim, token], and then its values as [token, head_dim].
  uint16_t *cache;
  int64_t extent_stride;  // In values. The other layers lie between a layer's extents.
  int32_t head_dim;
  int32_t window;  // The keys that a token sees, its own included. 0 is all of them.
  float scale;
  int32_t bidirectional;  // Whether a token also sees the rest of its span. Never with a window.
} Attention;

// Moves the rows in `Step.output_rows` to the top, and `Step.lora_runs` with them. Later operations
// run on only those rows, so none of them may need positions.
typedef struct {
  Tensor tensors[2];
} SelectOutputs;

// Fills in `Step.draws`.
typedef struct {
  Tensor logits;
} Sample;

typedef enum {
  OP_EMBED, OP_LINEAR, OP_HEAD_NORM, OP_ANGLES, OP_ROPE, OP_ATTENTION, OP_SELECT_OUTPUTS,
  OP_SAMPLE, OP_LAYER_NORM, OP_KINDS,
} OpKind;

typedef struct {
  int32_t kind;
  const void *arguments;
} Op;

// One sequence's tokens in a step.
typedef struct {
  int32_t first_row, count;
  int32_t position;     // Of its first token.
  int32_t first_page;   // Where its page table starts in `Step.pages`.
} Span;

// The fields are as in contract.py. A temperature is 0 for greedy, or at least 1e-5.
typedef struct {
  uint64_t seed, position;
  float temperature, top_p, min_p;
  int32_t top_k;
  int32_t row;    // Of the logits.
  int32_t token;  // The result, or -1 if a logit is not finite.
} Draw;

typedef struct {
  int32_t token_count, span_count, output_count, draw_count;
  const int32_t *tokens;
  const Span *spans;
  const int32_t *pages;
  const int32_t *output_rows;  // Ascending.
  Draw *draws;
  LoraRun *lora_runs;  // Ascending. A row that is in none uses the base model.
  int32_t lora_run_count;
} Step;

// The kernels for one instruction set.
typedef struct Kernels Kernels;

// The n-th best kernels that this processor can run, or null.
ARRIERO_API const Kernels *arriero_kernels(int32_t n);
ARRIERO_API const char *arriero_kernels_name(const Kernels *kernels);

// Rows are packed in panels of this many, so a matrix may be packed in runs of whole panels.
ARRIERO_API int32_t arriero_panel_rows(const Kernels *kernels);
// 0 if the type is unknown, or if a row is not a whole number of its blocks.
ARRIERO_API size_t arriero_packed_bytes(const Kernels *kernels, int32_t type, int32_t rows,
                                        int32_t columns);
// Reorders a GGUF tensor's bytes for these kernels. No value changes.
ARRIERO_API void arriero_pack(const Kernels *kernels, int32_t type, int32_t rows, int32_t columns,
                              const uint8_t *source, uint8_t *packed);

// Threads and scratch memory, for one caller at a time.
typedef struct Runtime Runtime;

// Null if the threads cannot be started. The caller of `arriero_run` is one of them.
ARRIERO_API Runtime *arriero_create(const Kernels *kernels, int32_t threads);
ARRIERO_API void arriero_destroy(Runtime *runtime);
// Returns 0, or ENOMEM.
ARRIERO_API int32_t arriero_run(Runtime *runtime, const Op *ops, int32_t count, const Step *step);
