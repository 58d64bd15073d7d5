// Finds the kernels that this processor can run. The build compiles kernels.c once for each.
#include "runtime.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const Kernels kernels_avx512_vnni, kernels_avx512, kernels_avx2, kernels_neon;

const Kernels *arriero_kernels(int32_t n) {
  const Kernels *usable[3];
  int count = 0;
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
  bool avx2 = HAS("avx2") && HAS("fma");  // Every processor with these has F16C too.
  bool avx512 = avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  if (avx512 && HAS("avx512vnni")) usable[count++] = &kernels_avx512_vnni;
  if (avx512) usable[count++] = &kernels_avx512;
  if (avx2) usable[count++] = &kernels_avx2;
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable[count++] = &kernels_neon;
#endif
  return 0 <= n && n < count ? usable[n] : NULL;
}

const char *arriero_kernels_name(const Kernels *kernels) { return kernels->name; }
