/* The task runner. */
#include "internal.h"

enum {
    MIN_PARALLEL_CYCLES = 8000,       /* posting a task costs some 2,000 cycles of cache-line traffic */
    CYCLES_PER_CLOCK_READ = 100000, /* so that a short list never reads the clock at all */
    SLICE_NS = 50000000,
    PORTION_CYCLES = 1 << 29,       /* for each worker; a longer task is run in portions, and can pause between them */
    MIN_PORTION_CHUNKS = 16       /* for each worker, so that they end a portion at about the same time */
};

int32_t krt_run_has_overlap(const krt_run *run, const int64_t *byte_counts) {
    for (int32_t output = run->input_count; output < run->external_count; output++) {
        uintptr_t start = (uintptr_t)run->externals[output], end = start + (uintptr_t)byte_counts[output];
        for (int32_t other = 0; other < output && start < end; other++) {
            uintptr_t other_start = (uintptr_t)run->externals[other];
            if (byte_counts[other] && other_start < end && start < other_start + (uintptr_t)byte_counts[other]) return 1;
        }
    }
    return 0;
}

int32_t krt_run_is_shorter(const krt_run *run, int64_t limit) {
    for (int32_t i = 0; i < run->task_count && limit > 0; i++) limit -= run->registers[run->tasks[i].cycles];
    return limit > 0;
}

void krt_run_reset(krt_run *run) {
    for (int32_t i = 0; i < run->external_count; i++) run->registers[i] = (int64_t)(intptr_t)run->externals[i];
    run->next_task = 0;
    run->next_chunk = 0;
}

static krt_job prepare_job(const krt_run *run, const krt_task *task) {
    const krt_argument *arguments = run->arguments + task->first_argument;
    for (int32_t i = 0; i < task->argument_count; i++)
        run->block[i] = run->registers[arguments[i].base] + run->registers[arguments[i].offset];
    return (krt_job){task->kernel, run->block, run->scratch, run->scratch_stride, NULL, 0, run->next_chunk};
}

static int32_t run_serially(const krt_job *job, int64_t chunks) {
    int32_t status = 0;
    for (int64_t i = 0; i < chunks && !status; i++)
        status = job->kernel(job->arguments, job->first_chunk + i, job->scratch);
    return status;
}

static int64_t count_portion_chunks(const krt_run *run, int64_t chunks, int64_t cycles) {
    int64_t workers = krt_thread_pool_get_size(run->thread_pool), portions = cycles / (PORTION_CYCLES * workers) + 1;
    int64_t even = chunks / portions + 1, minimum = MIN_PORTION_CHUNKS * workers;
    return even > minimum ? even : minimum;
}

/* Runs the task's next portion. `next_chunk` is zero again once it has none left. */
static int32_t run_task(krt_run *run, const krt_task *task, bool *owns_thread_pool) {
    int64_t all = run->registers[task->chunks], cycles = run->registers[task->cycles], chunks = all - run->next_chunk;
    if (chunks <= 0) return 0;
    krt_job job = prepare_job(run, task);
    int64_t phase_width = run->registers[task->phase_width];
    if (cycles > PORTION_CYCLES) {
        int64_t portion = count_portion_chunks(run, all, cycles);
        if (phase_width) portion -= portion % phase_width;
        if (portion < chunks) chunks = portion;
        run->next_chunk = (run->next_chunk + chunks) % all;
    }
    if (chunks == 1 || chunks > UINT32_MAX || cycles < MIN_PARALLEL_CYCLES) return run_serially(&job, chunks);
    if (!*owns_thread_pool) *owns_thread_pool = krt_thread_pool_acquire(run->thread_pool);
    if (run->worker_timestamps) {
        job.timestamps = run->worker_timestamps + 2 * run->next_task;
        job.timestamp_stride = 2 * (int64_t)run->worker_pitch;
    }
    if (!*owns_thread_pool) return run_serially(&job, chunks);
    if (phase_width)
        return krt_thread_pool_run_phases(run->thread_pool, &job, chunks / phase_width, (uint32_t)phase_width);
    return krt_thread_pool_run_chunks(run->thread_pool, &job, (uint32_t)chunks);
}

int32_t krt_run_resume(krt_run *run) {
    bool owns_thread_pool = false;
    int32_t status = 0;
    int64_t cycles_to_clock_read = CYCLES_PER_CLOCK_READ, deadline = 0;
    for (; run->next_task < run->task_count; run->next_task += !run->next_chunk) {
        const krt_task *task = &run->tasks[run->next_task];
        int64_t cycles = run->registers[task->cycles];
        if (cycles >= cycles_to_clock_read) {
            cycles_to_clock_read = CYCLES_PER_CLOCK_READ;
            int64_t now = krt_get_time_ns();
            if (!deadline) deadline = now + SLICE_NS;
            if (now > deadline && !run->never_pauses) {
                status = KRT_PAUSED;
                break;
            }
        } else {
            cycles_to_clock_read -= cycles;
        }
        if (run->timestamps && !run->next_chunk) run->timestamps[2 * run->next_task] = krt_get_time_ns();
        status = run_task(run, task, &owns_thread_pool);
        if (run->timestamps) run->timestamps[2 * run->next_task + 1] = krt_get_time_ns();
        if (status) break;
    }
    if (owns_thread_pool) krt_thread_pool_release(run->thread_pool);
    return status;
}

int32_t krt_run_start(krt_run *run) {
    krt_run_reset(run);
    return krt_run_resume(run);
}

int32_t krt_run_iterations(krt_run *run, const krt_cursor *cursors, int32_t condition, int64_t count,
                           int64_t *started_count) {
    for (*started_count = 0; *started_count < count;) {
        int64_t iteration = (*started_count)++;
        for (int32_t i = 0; i < run->external_count; i++)
            run->registers[i] =
                cursors[i].start + iteration * cursors[i].step + iteration % 2 * cursors[i].ping_pong_offset;
        run->next_task = 0;
        run->next_chunk = 0;
        int32_t status = krt_run_resume(run);
        if (status || (condition >= 0 && !*(const char *)(intptr_t)run->registers[condition])) return status;
    }
    return 0;
}
