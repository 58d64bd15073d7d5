// With no arguments, lists the instruction sets. With SET CHECK [SEED], runs one check on one.
#include <stdarg.h>

#include "harness.h"

const Kernels *kernels;
static char description[256];

static const struct {
  const char *name;
  void (*run)(void);
} CHECKS[] = {
    {"embed", check_embed},         {"linear", check_linear},     {"rows", check_rows},
    {"attention", check_attention}, {"sampling", check_sampling}, {"lora", check_lora},
    {"wide", check_wide},
};

void describe(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(description, sizeof description, format, arguments);
  va_end(arguments);
}

void fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fprintf(stderr, "%s: ", description);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
  _Exit(1);
}

void require_close(double actual, double expected, double bound, int row, int column) {
  REQUIRE(fabs(actual - expected) <= bound, "[%d, %d] is %.9g, and not %.9g within %.3g", row,
          column, actual, expected, bound);
}

int main(int count, char **arguments) {
  for (int n = 0; (kernels = arriero_kernels(n)); n++) {
    if (count < 3) puts(arriero_kernels_name(kernels));
    else if (!strcmp(arriero_kernels_name(kernels), arguments[1])) break;
  }
  if (count < 3) return 0;
  describe("%s %s", arguments[1], arguments[2]);
  REQUIRE(kernels, "the library does not offer this instruction set");
  seed_random(count > 3 ? strtoull(arguments[3], NULL, 10) : 0);
  for (int n = 0; n < COUNT(CHECKS); n++) {
    if (strcmp(CHECKS[n].name, arguments[2])) continue;
    CHECKS[n].run();
    close_runtimes();
    return 0;
  }
  fail("there is no such check");
}
