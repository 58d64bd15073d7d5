// Buffers with nothing to spare. Without AddressSanitizer, each ends at a page that faults.
#define _DEFAULT_SOURCE
#include <sys/mman.h>
#include <unistd.h>

#include "harness.h"

static struct {
  char *start;
  size_t bytes;
} held[4096];
static int held_count;

void *allocate(size_t bytes) {
  REQUIRE(held_count < COUNT(held), "the case has too many buffers");
#ifdef USE_MALLOC
  char *start = calloc(bytes, 1);
  REQUIRE(start, "out of memory");
  return held[held_count++].start = start;
#else
  size_t page = sysconf(_SC_PAGESIZE), usable = (bytes + page - 1) / page * page;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS;
  char *start = mmap(NULL, usable + page, PROT_READ | PROT_WRITE, flags, -1, 0);
  REQUIRE(start != MAP_FAILED && !mprotect(start + usable, page, PROT_NONE), "out of memory");
  held[held_count].start = start;
  held[held_count++].bytes = usable + page;
  return start + usable - bytes;
#endif
}

void *duplicate(const void *from, size_t bytes) { return memcpy(allocate(bytes), from, bytes); }

void release_all(void) {
  while (held_count) {
    held_count--;
#ifdef USE_MALLOC
    free(held[held_count].start);
#else
    munmap(held[held_count].start, held[held_count].bytes);
#endif
  }
}
