// A pool of threads that runs the tasks of one parallel loop at a time.
#pragma once

typedef struct Pool Pool;

// `thread` is from 0 to threads - 1, and names the scratch memory that the task may use.
typedef void Task(const void *job, int task, int thread);

Pool *pool_create(int threads);
void pool_destroy(Pool *pool);
// Returns once all `count` tasks have run. The calling thread takes part, as thread 0.
void pool_run(Pool *pool, Task *task, const void *job, int count);
// Lets the other threads sleep at once, as no loop will follow soon.
void pool_rest(Pool *pool);
