/* A task whose chunks come in phases, each of which waits for the one before.
 *
 * Posting every phase as a task would cost several trips between cores, so the task is posted once. Each worker
 * keeps to one lane, the same chunk of every phase, and reads the progress of the others. It steals a chunk that
 * stays unclaimed, so here too a worker that is asleep blocks no other.
 */
#include "internal.h"

#include <sched.h>

enum {
    SPINS_BEFORE_STEALING = 64, /* a microsecond or two; until then, looking would only slow the lane's own worker */
    SPINS_BEFORE_YIELDING = 512
};

#define FAILED INT64_MAX

typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t claimed; /* both count phases */
    _Alignas(CACHE_LINE) _Atomic int64_t done;
} lane;

typedef struct {
    krt_job job;
    int64_t phase_count, phase_width;
    lane *lanes;
} phased_job;

static int32_t run_if_unclaimed(const phased_job *r, int64_t phase, int64_t lane_index) {
    lane *l = &r->lanes[lane_index];
    int64_t expected = phase;
    if (atomic_load_explicit(&l->claimed, memory_order_relaxed) != phase) return 0;
    if (!atomic_compare_exchange_strong(&l->claimed, &expected, phase + 1)) return 0;
    int32_t status =
        r->job.kernel(r->job.arguments, r->job.first_chunk + phase * r->phase_width + lane_index, r->job.scratch);
    atomic_store_explicit(&l->done, status ? FAILED : phase + 1, memory_order_release);
    return status;
}

/* The kernel that each worker runs, with its lane as the chunk. */
static int32_t run_lane(const int64_t *arguments, int64_t own_lane, char *scratch) {
    (void)scratch;
    const phased_job r = *(const phased_job *)arguments;
    for (int64_t phase = 0; phase < r.phase_count; phase++) {
        int32_t status = run_if_unclaimed(&r, phase, own_lane);
        for (int64_t i = 0, spins = 0, done; i < r.phase_width; i++) {
            int64_t lane_index = (own_lane + i) % r.phase_width;
            for (; (done = atomic_load_explicit(&r.lanes[lane_index].done, memory_order_acquire)) <= phase; spins++) {
                if (spins >= SPINS_BEFORE_STEALING) status = run_if_unclaimed(&r, phase, lane_index);
                if (spins >= SPINS_BEFORE_YIELDING) sched_yield();
                else krt_relax_cpu();
            }
            if (status || done == FAILED) return status;
        }
    }
    return 0;
}

int32_t krt_thread_pool_run_phases(krt_thread_pool *thread_pool, const krt_job *job, int64_t phase_count,
                                   uint32_t phase_width) {
    lane lanes[phase_width];
    for (uint32_t i = 0; i < phase_width; i++) {
        atomic_init(&lanes[i].claimed, 0);
        atomic_init(&lanes[i].done, 0);
    }
    phased_job r = {*job, phase_count, phase_width, lanes};
    krt_job lane_job = *job;
    lane_job.kernel = run_lane;
    lane_job.arguments = (const int64_t *)&r;
    lane_job.first_chunk = 0;
    return krt_thread_pool_run_chunks(thread_pool, &lane_job, phase_width);
}
