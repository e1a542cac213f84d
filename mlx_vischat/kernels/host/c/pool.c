// A pool of threads that share out one loop at a time.
//
// The caller works too, and waits only for threads that have joined in. So a worker that a busy
// machine does not schedule delays nothing, and a second caller simply runs its loop alone.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "simd.h"

// Long enough to outlast the Python between two operations. After it, a worker sleeps.
#define SPIN_NANOSECONDS 500000

// Does items [start, stop). No two running calls of a loop have the same `thread`.
typedef void Task(const void *job, long start, long stop, long thread);

static long thread_count = 1;
static struct {
    pthread_mutex_t caller, sleep;
    pthread_cond_t wake;
    long workers;
    Task *task;
    const void *job;
    long count, grain;
    atomic_long next, joined, sleepers, generation;
    atomic_bool is_open;
} pool;

// A forked child has none of the parent's workers, and may have inherited a held lock.
static void reset_pool(void) {
    memset(&pool, 0, sizeof pool);
    pthread_mutex_init(&pool.caller, NULL);
    pthread_mutex_init(&pool.sleep, NULL);
    pthread_cond_init(&pool.wake, NULL);
}

// Called once, before anything else.
void set_up_pool(long threads) {
    thread_count = threads;
    reset_pool();
    pthread_atfork(NULL, NULL, reset_pool);
}

// Long runs first, which stream well from memory, then short ones, so that all finish together.
static void take_items(long thread) {
    long start = pool.next;
    while (start < pool.count) {
        long stop =
            MIN(pool.count, start + MAX(pool.grain, (pool.count - start) / (2 * thread_count)));
        if (atomic_compare_exchange_weak(&pool.next, &start, stop)) {
            pool.task(pool.job, start, stop, thread);
            start = pool.next;
        }
    }
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void wait_for_loop(long last_generation) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    while (pool.generation == last_generation && nanoseconds() < deadline) sched_yield();
    if (pool.generation != last_generation) return;
    pthread_mutex_lock(&pool.sleep);
    pool.sleepers++;
    while (pool.generation == last_generation) pthread_cond_wait(&pool.wake, &pool.sleep);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.sleep);
}

static void *work(void *thread) {
    for (;;) {
        long generation = pool.generation;
        pool.joined++;
        if (pool.is_open) take_items((long)thread);
        pool.joined--;
        wait_for_loop(generation);
    }
    return NULL;
}

static void start_workers(void) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);  // Signals are for Python's threads.
    pthread_t worker;
    while (pool.workers + 1 < thread_count)
        pthread_create(&worker, NULL, work, (void *)++pool.workers);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Runs `task` over [0, count). `cost` is roughly the multiplications or values read for an item.
static void parallel_for(Task *task, const void *job, long count, long cost) {
    long grain = CEIL_DIV(16384, MAX(cost, 1));
    if (count < 2 * grain || thread_count == 1 || pthread_mutex_trylock(&pool.caller)) {
        task(job, 0, count, 0);
        return;
    }
    if (!pool.workers) start_workers();
    pool.task = task, pool.job = job, pool.count = count, pool.grain = grain, pool.next = 0;
    pool.is_open = true;
    pool.generation++;
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.sleep);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.sleep);
    }
    take_items(0);
    pool.is_open = false;
    // Yielding at once would give this thread's turn to other programs at every operation.
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS / 10;
    while (pool.joined)
        if (nanoseconds() > deadline) sched_yield();
    pthread_mutex_unlock(&pool.caller);
}
