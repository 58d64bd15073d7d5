// A program of its own, for ThreadSanitizer: many short loops, on more threads than cores.
//
// Tasks share only plain memory, so that the pool alone must order their accesses.
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "pool.h"

enum { MAX_TASKS = 200, MAX_THREADS = 64 };

typedef struct {
  int loop, threads;
} Job;

static int last_loop[MAX_TASKS], runs[MAX_TASKS];
static long thread_runs[MAX_THREADS];

static void require(int condition, const char *message) {
  if (condition) return;
  fprintf(stderr, "%s\n", message);
  _Exit(1);
}

// Longer than a thread spins, so that the others go to sleep.
static void nap(void) { nanosleep(&(struct timespec){0, 300000}, NULL); }

static void task(const void *argument, int n, int thread) {
  const Job *job = argument;
  require(0 <= thread && thread < job->threads, "A thread's number is out of range.");
  if (job->loop % 16 == 0 && n % 8 == 1) nap();
  last_loop[n] = job->loop;
  runs[n]++;
  thread_runs[thread]++;
}

static void stress(int threads, int loops) {
  Pool *pool = pool_create(threads);
  require(pool != NULL, "The threads did not start.");
  for (int loop = 1; loop <= loops; loop++) {
    int count = rand() % (loop % 10 ? 9 : MAX_TASKS + 1);
    pool_run(pool, task, &(Job){loop, threads}, count);
    for (int n = 0; n < MAX_TASKS; n++) {
      require(runs[n] == (n < count), "A task did not run exactly once.");
      require(n >= count || last_loop[n] == loop, "A task ran with another loop's job.");
      runs[n] = 0;
    }
    if (rand() % 8 == 0) pool_rest(pool);
    if (rand() % 64 == 0) nap();
  }
  pool_destroy(pool);
}

int main(void) {
  stress(1, 50);
  stress(2, 3000);
  stress(3, 2000);
  stress(7, 1000);
  stress(MAX_THREADS, 150);
  for (int n = 0; n < 30; n++) stress(4, n % 3);  // Closes while the threads are still starting.
  return 0;
}
