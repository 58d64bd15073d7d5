// Each thread starts with its own contiguous share of a loop's tasks, and then steals.
//
// There is no barrier. A loop ends when its tasks are done, so a thread that has lost its core to a
// neighbour delays the others only while it holds a task. A thread with nothing to do spins
// briefly and then sleeps, which spares the CPU quota and frees its core for that stalled thread.
#define _POSIX_C_SOURCE 200809L
#include "pool.h"

#include <pthread.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
  LINE = 128,  // Two cache lines, as processors fetch them in pairs.
  SPIN_NANOSECONDS = 100000,  // A few times what it costs to sleep and be woken.
};

// Where threads sleep until a condition holds.
typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t changed;
  atomic_int sleepers;
} Gate;

typedef struct {
  alignas(LINE) atomic_uint_least64_t share;  // end << 32 | next.
  Pool *pool;
  pthread_t handle;
} Worker;

struct Pool {
  // A thread reads these two only while it holds a task, when they cannot change.
  Task *task;
  const void *job;
  int threads;
  Worker *workers;
  atomic_uint loop;  // Counts the loops.
  atomic_bool resting, closing;
  alignas(LINE) atomic_int unfinished;
  alignas(LINE) Gate start;
  alignas(LINE) Gate finish;
};

typedef bool Condition(Pool *pool, unsigned last_loop);

static bool has_new_loop(Pool *pool, unsigned last_loop) { return pool->loop != last_loop; }

static bool is_finished(Pool *pool, unsigned last_loop) {
  (void)last_loop;
  return !pool->unfinished;
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static void wait_for(Pool *pool, Gate *gate, Condition *holds, unsigned last_loop) {
  int64_t deadline = 0;
  for (unsigned spins = 1; !pool->resting; spins++) {
    if (holds(pool, last_loop)) return;
    relax();
    if (spins % 64) continue;
    if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
    if (nanoseconds() > deadline) break;
  }
  pthread_mutex_lock(&gate->mutex);
  gate->sleepers++;
  while (!holds(pool, last_loop)) pthread_cond_wait(&gate->changed, &gate->mutex);
  gate->sleepers--;
  pthread_mutex_unlock(&gate->mutex);
}

// Call this after the condition has become true.
static void wake(Gate *gate) {
  if (!gate->sleepers) return;
  pthread_mutex_lock(&gate->mutex);
  pthread_mutex_unlock(&gate->mutex);
  pthread_cond_broadcast(&gate->changed);
}

// Runs what is left of one thread's share, and returns how many tasks that was.
static int drain(Pool *pool, Worker *owner, int thread) {
  int done = 0;
  uint_least64_t share = owner->share;
  while ((uint32_t)share < share >> 32) {
    if (atomic_compare_exchange_weak(&owner->share, &share, share + 1)) {
      pool->task(pool->job, (int)(uint32_t)share, thread);
      done++;
      share = owner->share;
    }
  }
  return done;
}

static void take_part(Pool *pool, int thread) {
  for (int offset = 0; offset < pool->threads && pool->unfinished; offset++) {
    int done = drain(pool, &pool->workers[(thread + offset) % pool->threads], thread);
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done) wake(&pool->finish);
  }
}

static void *work(void *argument) {
  Worker *self = argument;
  Pool *pool = self->pool;
  for (unsigned loop = 0;;) {
    wait_for(pool, &pool->start, has_new_loop, loop);
    loop = pool->loop;
    if (pool->closing) return NULL;
    take_part(pool, (int)(self - pool->workers));
  }
}

void pool_run(Pool *pool, Task *task, const void *job, int count) {
  if (count <= 1 || pool->threads == 1) {
    for (int n = 0; n < count; n++) task(job, n, 0);
    return;
  }
  pool->task = task;
  pool->job = job;
  atomic_store_explicit(&pool->resting, false, memory_order_relaxed);
  atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
  uint64_t threads = pool->threads, next = 0;
  for (uint64_t n = 0; n < threads; n++) {
    uint64_t end = ((n + 1) * count + threads - 1) / threads;
    atomic_store_explicit(&pool->workers[n].share, end << 32 | next, memory_order_release);
    next = end;
  }
  pool->loop++;
  wake(&pool->start);
  take_part(pool, 0);
  wait_for(pool, &pool->finish, is_finished, 0);
}

void pool_rest(Pool *pool) { pool->resting = true; }

static void *zeroed_lines(size_t bytes) {
  void *memory = aligned_alloc(LINE, bytes);
  return memory ? memset(memory, 0, bytes) : NULL;
}

Pool *pool_create(int threads) {
  Pool *pool = zeroed_lines(sizeof *pool);
  if (!pool) return NULL;
  pool->start = pool->finish = (Gate){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
  pool->resting = true;
  pool->workers = zeroed_lines(threads * sizeof(Worker));

  // The threads inherit this mask, so that signals go to the threads that handle them.
  sigset_t blocked, before;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGSEGV);
  sigdelset(&blocked, SIGBUS);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  for (pool->threads = 1; pool->workers && pool->threads < threads; pool->threads++) {
    Worker *worker = &pool->workers[pool->threads];
    worker->pool = pool;
    if (pthread_create(&worker->handle, NULL, work, worker)) break;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);

  if (pool->workers && pool->threads == threads) return pool;
  pool_destroy(pool);
  return NULL;
}

void pool_destroy(Pool *pool) {
  pool->closing = true;
  pool->loop++;
  wake(&pool->start);
  for (int n = 1; n < pool->threads; n++) pthread_join(pool->workers[n].handle, NULL);
  free(pool->workers);
  free(pool);
}
