/* What the core's files share with each other, and not with Python. */
#ifndef KERNELRT_INTERNAL_H
#define KERNELRT_INTERNAL_H

#define _GNU_SOURCE
#define _DARWIN_C_SOURCE

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "kernelrt.h"

enum { CACHE_LINE = 128 }; /* the largest in use, and the pair that x86 prefetches together */

/* Call this in each iteration of a spin loop. */
static inline void krt_relax_cpu(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Increments in each forked child. An object that recorded another value has lost its threads,
 * and its locks may be held by a thread that no longer exists. */
int krt_get_fork_count(void);

/* One process-wide lock, held across fork() so that what it guards is consistent in the child. */
void krt_lock_process(void);
void krt_unlock_process(void);

/* Starts a thread with every signal blocked, so that Ctrl-C reaches Python's. Returns an errno. */
int krt_spawn_thread(pthread_t *thread, void *(*body)(void *), void *argument);

typedef struct {
    krt_kernel kernel;
    const int64_t *arguments;
    char *scratch;
    int64_t scratch_stride;
    int64_t *timestamps; /* NULL, or worker 0's start and end; worker w's are at timestamps + w * timestamp_stride */
    int64_t timestamp_stride;
    int64_t first_chunk;
} krt_job;

int32_t krt_thread_pool_get_size(const krt_thread_pool *thread_pool);
/* False when another run holds the thread pool, or it has no threads to add. */
bool krt_thread_pool_acquire(krt_thread_pool *thread_pool);
void krt_thread_pool_release(krt_thread_pool *thread_pool);
/* Runs `chunks` chunks, from the job's first, on an acquired thread pool. Returns 0, or the status of a failure. */
int32_t krt_thread_pool_run_chunks(krt_thread_pool *thread_pool, const krt_job *job, uint32_t chunks);
/* As krt_thread_pool_run_chunks, for `phase_count` phases of `phase_width` chunks each. */
int32_t krt_thread_pool_run_phases(krt_thread_pool *thread_pool, const krt_job *job, int64_t phase_count,
                                   uint32_t phase_width);

#endif
