// Reads a large buffer on every allowed CPU in several ways, and prints a line for each:
// bytes per second, streams per thread, the prefetch hint, and its distance in bytes.
// Usage: bandwidth BYTES
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
#define VECTOR 64
#elif defined(__AVX2__)
#define VECTOR 32
#else
#define VECTOR 16
#endif
typedef uint64_t Vector __attribute__((vector_size(VECTOR)));

enum { LINE = 64, HUGE_PAGE = 2 << 20, PASSES = 2 };
enum { NONE, L1, L2, ONCE, HINTS };
static const char *const hint_names[HINTS] = {"none", "L1", "L2", "non-temporal"};

static size_t share;  // Bytes for each thread.
static int threads, cpus[CPU_SETSIZE];
static pthread_barrier_t barrier;
static volatile uint64_t sinks[CPU_SETSIZE];  // Keeps the compiler from dropping the reads.

// Bytes in each stream. An odd number of lines keeps the streams in different cache sets.
static size_t stream_bytes(int streams) { return ((share / streams / LINE - 1) | 1) * LINE; }

static inline __attribute__((always_inline)) uint64_t
read_streams(const char *data, int streams, int hint, int distance) {
    const size_t length = stream_bytes(streams);
    Vector sum = {0};
    for (size_t at = 0; at < length; at += LINE) {
        for (int stream = 0; stream < streams; stream++) {
            const char *line = data + stream * length + at;
            if (hint == L1) __builtin_prefetch(line + distance, 0, 3);
            if (hint == L2) __builtin_prefetch(line + distance, 0, 2);
            if (hint == ONCE) __builtin_prefetch(line + distance, 0, 0);
            // The whole line comes from memory, however little of it is used.
            sum ^= *(const Vector *)line;
        }
    }
    uint64_t total = 0;
    for (int lane = 0; lane < VECTOR / 8; lane++) total ^= sum[lane];
    return total;
}

// Each hint gets a loop of its own, with no branch inside.
static uint64_t read_share(const char *data, int streams, int hint, int distance) {
    switch (hint) {
    case L1: return read_streams(data, streams, L1, distance);
    case L2: return read_streams(data, streams, L2, distance);
    case ONCE: return read_streams(data, streams, ONCE, distance);
    default: return read_streams(data, streams, NONE, 0);
    }
}

static double together(void) {
    pthread_barrier_wait(&barrier);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void measure(size_t id, const char *data, int streams, int hint, int distance) {
    // Timed from before the others may start, so a late timer cannot overstate the speed.
    double start = together();
    together();
    sinks[id] = read_share(data, streams, hint, distance);
    double rate = (double)threads * streams * stream_bytes(streams) / (together() - start);
    if (id == 0) printf("%.0f %d %s %d\n", rate, streams, hint_names[hint], distance);
}

static void *work(void *argument) {
    const size_t id = (size_t)argument;
    cpu_set_t own;
    CPU_ZERO(&own);
    CPU_SET(cpus[id], &own);
    sched_setaffinity(0, sizeof own, &own);

    // Written by the thread that reads it, so that it is on that thread's NUMA node.
    uint64_t *data = aligned_alloc(HUGE_PAGE, share + HUGE_PAGE);
    if (!data) perror("aligned_alloc"), exit(1);
    madvise(data, share, MADV_HUGEPAGE);
    for (size_t i = 0; i < share / 8; i++) data[i] = (i + id * share) * 0x9E3779B97F4A7C15u;

    for (int pass = 0; pass < PASSES; pass++) {
        for (int streams = 1; streams <= 16; streams *= 2) {
            measure(id, (char *)data, streams, NONE, 0);
            for (int hint = L1; hint < HINTS; hint++)
                for (int distance = 512; distance <= 4096; distance *= 8)
                    measure(id, (char *)data, streams, hint, distance);
        }
    }
    return NULL;
}

int main(int argc, char **argv) {
    cpu_set_t allowed;
    if (argc != 2 || sched_getaffinity(0, sizeof allowed, &allowed)) return 2;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed)) cpus[threads++] = cpu;
    share = (strtoull(argv[1], NULL, 10) / threads / HUGE_PAGE + 1) * HUGE_PAGE;
    pthread_barrier_init(&barrier, NULL, threads);
    pthread_t thread;
    for (size_t id = 1; id < (size_t)threads; id++)
        if (pthread_create(&thread, NULL, work, (void *)id)) return 1;
    work(0);
    return 0;
}
