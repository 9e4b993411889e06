/* The thread pool.
 *
 * Each worker starts with a contiguous range of a task's chunks and takes them from the front, so
 * that it finds the same data in its own cache task after task. When its range is empty it takes
 * from the back of the others'. A task ends when its chunks are done, so a worker that is asleep
 * or descheduled blocks no other.
 */
#include "internal.h"

#include <sched.h>

enum {
    SPINS_PER_CLOCK_READ = 64,
    YIELD_AFTER_NS = 10000,       /* past this a waiter may be keeping the awaited thread off its core */
    SLEEP_BETWEEN_RUNS_NS = 50000,
    SLEEP_WITHIN_RUN_NS = 1000000 /* more work is certain here, and waking costs as much as a task */
};

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t chunk_range; /* the chunks left: [low half, high half) */
    krt_thread_pool *thread_pool;
    pthread_t thread;
} worker;

/* A change of `value` that waiters spin for, and then sleep for. */
typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t value;
    _Atomic int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} wait_counter;

struct krt_thread_pool {
    wait_counter posted;     /* how many tasks have been posted */
    wait_counter unfinished; /* chunks of the current task that nobody has reported done */
    _Alignas(CACHE_LINE) krt_job job; /* read only while holding an unreported chunk */
    _Atomic int32_t status;
    _Alignas(CACHE_LINE) _Atomic bool is_acquired, stopping;
    _Atomic int fork_count;
    int32_t size, started;
    worker workers[];
};

static void init_counter(wait_counter *b) {
    atomic_store(&b->value, 0);
    atomic_store(&b->sleepers, 0);
    pthread_mutex_init(&b->lock, NULL);
    pthread_cond_init(&b->changed, NULL);
}

static void destroy_counter(wait_counter *b) {
    pthread_mutex_destroy(&b->lock);
    pthread_cond_destroy(&b->changed);
}

static void add_to_counter(wait_counter *b, int64_t amount) {
    atomic_fetch_add(&b->value, amount);
    if (!atomic_load(&b->sleepers)) return;
    pthread_mutex_lock(&b->lock);
    pthread_cond_broadcast(&b->changed);
    pthread_mutex_unlock(&b->lock);
}

/* Returns the wait_counter's value once it differs from `seen`. */
static int64_t wait_for_change(krt_thread_pool *thread_pool, wait_counter *b, int64_t seen) {
    int64_t value, start = 0, waited = 0;
    do {
        for (int i = 0; i < SPINS_PER_CLOCK_READ; i++, krt_relax_cpu())
            if ((value = atomic_load_explicit(&b->value, memory_order_acquire)) != seen) return value;
        if (!start) start = krt_get_time_ns();
        else waited = krt_get_time_ns() - start;
        if (waited > YIELD_AFTER_NS) sched_yield();
    } while (waited < (atomic_load(&thread_pool->is_acquired) ? SLEEP_WITHIN_RUN_NS : SLEEP_BETWEEN_RUNS_NS));

    pthread_mutex_lock(&b->lock);
    atomic_fetch_add(&b->sleepers, 1);
    while ((value = atomic_load(&b->value)) == seen) pthread_cond_wait(&b->changed, &b->lock);
    atomic_fetch_sub(&b->sleepers, 1);
    pthread_mutex_unlock(&b->lock);
    return value;
}

static bool claim_chunk(worker *from, bool front, uint32_t *chunk) {
    uint64_t chunk_range = atomic_load_explicit(&from->chunk_range, memory_order_relaxed), rest;
    do {
        uint32_t first = (uint32_t)chunk_range, end = (uint32_t)(chunk_range >> 32);
        if (first == end) return false;
        *chunk = front ? first : end - 1;
        rest = front ? chunk_range + 1 : chunk_range - (1ull << 32);
    } while (!atomic_compare_exchange_weak(&from->chunk_range, &chunk_range, rest));
    return true;
}

static void run_available_chunks(krt_thread_pool *thread_pool, int32_t self) {
    int64_t done = 0;
    int64_t *timestamps = NULL;
    uint32_t chunk;
    for (int32_t i = 0; i < thread_pool->size; i++) {
        while (claim_chunk(&thread_pool->workers[(self + i) % thread_pool->size], i == 0, &chunk)) {
            const krt_job *job = &thread_pool->job;
            if (job->timestamps && !done) {
                timestamps = job->timestamps + self * job->timestamp_stride;
                if (!timestamps[0])
                    timestamps[0] = krt_get_time_ns(); /* a worker that was early can come to a task twice */
            }
            int32_t status =
                job->kernel(job->arguments, job->first_chunk + chunk, job->scratch + self * job->scratch_stride);
            if (status) atomic_store(&thread_pool->status, status);
            done++;
        }
    }
    if (timestamps) timestamps[1] = krt_get_time_ns();
    if (done) add_to_counter(&thread_pool->unfinished, -done);
}

static void *run_worker(void *argument) {
    worker *self = argument;
    krt_thread_pool *thread_pool = self->thread_pool;
    for (int64_t seen = 0; !atomic_load(&thread_pool->stopping);) {
        seen = wait_for_change(thread_pool, &thread_pool->posted, seen);
        __builtin_prefetch(&thread_pool->job); /* so that this miss overlaps the one on the chunk range */
        run_available_chunks(thread_pool, (int32_t)(self - thread_pool->workers));
    }
    return NULL;
}

static void reset_thread_pool(krt_thread_pool *thread_pool) {
    init_counter(&thread_pool->posted);
    init_counter(&thread_pool->unfinished);
    atomic_store(&thread_pool->status, 0);
    atomic_store(&thread_pool->is_acquired, false);
    atomic_store(&thread_pool->stopping, false);
    thread_pool->started = 1;
    for (int32_t i = 0; i < thread_pool->size; i++) {
        atomic_store(&thread_pool->workers[i].chunk_range, 0);
        thread_pool->workers[i].thread_pool = thread_pool;
    }
    atomic_store(&thread_pool->fork_count, krt_get_fork_count());
}

static void recover_from_fork(krt_thread_pool *thread_pool) {
    if (atomic_load(&thread_pool->fork_count) == krt_get_fork_count()) return;
    krt_lock_process();
    if (atomic_load(&thread_pool->fork_count) != krt_get_fork_count()) reset_thread_pool(thread_pool);
    krt_unlock_process();
}

krt_thread_pool *krt_thread_pool_create(int32_t threads) {
    krt_thread_pool *thread_pool = aligned_alloc(CACHE_LINE, sizeof *thread_pool + (size_t)threads * sizeof(worker));
    if (!thread_pool) return NULL;
    thread_pool->size = threads;
    reset_thread_pool(thread_pool);
    return thread_pool;
}

void krt_thread_pool_destroy(krt_thread_pool *thread_pool) {
    recover_from_fork(thread_pool);
    atomic_store(&thread_pool->stopping, true);
    add_to_counter(&thread_pool->posted, 1);
    for (int32_t i = 1; i < thread_pool->started; i++) pthread_join(thread_pool->workers[i].thread, NULL);
    destroy_counter(&thread_pool->posted);
    destroy_counter(&thread_pool->unfinished);
    free(thread_pool);
}

int32_t krt_thread_pool_get_size(const krt_thread_pool *thread_pool) { return thread_pool->size; }

bool krt_thread_pool_acquire(krt_thread_pool *thread_pool) {
    if (thread_pool->size == 1) return false;
    recover_from_fork(thread_pool);
    if (atomic_exchange(&thread_pool->is_acquired, true)) return false;
    /* The chunks of a worker that the system would not start are stolen by the others. */
    for (; thread_pool->started < thread_pool->size; thread_pool->started++) {
        worker *next = &thread_pool->workers[thread_pool->started];
        if (krt_spawn_thread(&next->thread, run_worker, next)) break;
    }
    return true;
}

void krt_thread_pool_release(krt_thread_pool *thread_pool) { atomic_store(&thread_pool->is_acquired, false); }

int32_t krt_thread_pool_run_chunks(krt_thread_pool *thread_pool, const krt_job *job, uint32_t chunks) {
    thread_pool->job = *job;
    atomic_store_explicit(&thread_pool->unfinished.value, chunks, memory_order_relaxed);
    uint64_t size = (uint64_t)thread_pool->size;
    for (uint64_t i = 0; i < size; i++) {
        uint64_t first = (chunks * i + size - 1) / size, end = (chunks * (i + 1) + size - 1) / size;
        atomic_store_explicit(&thread_pool->workers[i].chunk_range, end << 32 | first, memory_order_release);
    }
    add_to_counter(&thread_pool->posted, 1);
    run_available_chunks(thread_pool, 0);
    for (int64_t left = chunks; left;) left = wait_for_change(thread_pool, &thread_pool->unfinished, left);
    return atomic_load(&thread_pool->status) ? atomic_exchange(&thread_pool->status, 0) : 0;
}
