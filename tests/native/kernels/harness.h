// What the checks share. They reach the library only through arriero.h.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "arriero.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define PICK(...) ((int[]){__VA_ARGS__}[between(0, COUNT(((int[]){__VA_ARGS__})) - 1)])

static inline int padded(int width) { return (width + GROUP - 1) / GROUP * GROUP; }
static inline int smaller(int a, int b) { return a < b ? a : b; }
static inline float *row_at(Tensor t, int row) { return t.data + (size_t)row * t.stride; }

// main.c
extern const Kernels *kernels;
// Names the case for a failure's message.
__attribute__((format(printf, 1, 2))) void describe(const char *format, ...);
__attribute__((format(printf, 1, 2), noreturn)) void fail(const char *format, ...);
#define REQUIRE(condition, ...) ((condition) ? (void)0 : fail(__VA_ARGS__))
void require_close(double actual, double expected, double bound, int row, int column);

// numbers.c
void seed_random(uint64_t seed);
uint64_t random_bits(void);
int between(int least, int most);
double uniform(double least, double most);
double from_half(uint16_t bits);
uint16_t to_half(double value);

// memory.c
// Exactly `bytes` of zeros, which last until `release_all`. An access past their end is fatal.
void *allocate(size_t bytes);
void *duplicate(const void *from, size_t bytes);
void release_all(void);

// steps.c
Tensor new_tensor(int rows, int width);
Tensor random_tensor(int rows, int width, double largest);
Tensor copy_rows(Tensor tensor, int first, int count);
void require_zero_padding(Tensor tensor, int rows);
void require_same_bits(Tensor part, Tensor whole, int first, int count);
// Goes round the thread counts above 1.
int next_threads(void);
void run_op(OpKind kind, const void *arguments, const Step *step, int threads);
void close_runtimes(void);

void check_embed(void);
void check_linear(void);
void check_lora(void);
void check_wide(void);
void check_rows(void);
void check_attention(void);
void check_sampling(void);
