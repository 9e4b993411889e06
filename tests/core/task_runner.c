/* The runner, the thread pool and streams. The counts are not atomic, so the sanitizer reports any race. */
#include "check.h"

#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { TASKS = 6, MAX_CHUNKS = 200, WORKERS = 3, FAILED = 7, NEVER = -1 };
enum { COUNTS, ZERO, CHUNKS, CYCLES, WIDTH, FAILING, PAUSE_NS, REGISTERS };

/* Adds one to its chunk's count. */
static int32_t count_chunk(const int64_t *arguments, int64_t chunk, char *scratch) {
    int64_t *counts = (int64_t *)(intptr_t)arguments[0];
    ++*scratch;
    if (arguments[2]) nanosleep(&(struct timespec){0, arguments[2]}, NULL);
    counts[chunk]++;
    return chunk == arguments[1] && counts[chunk] == 3 ? FAILED : 0;
}

typedef struct {
    krt_task tasks[TASKS];
    int64_t registers[REGISTERS], block[3], timestamps[2 * TASKS];
    char scratch[WORKERS * 64];
    void *externals[1];
    krt_run run;
} list;

/* The chunk `failing` fails when its count reaches three. */
static krt_run *build_run(list *l, krt_thread_pool *thread_pool, int64_t *counts, int64_t chunks, int64_t cycles,
                          int64_t failing) {
    static const krt_argument arguments[] = {{COUNTS, ZERO}, {FAILING, ZERO}, {PAUSE_NS, ZERO}};
    *l = (list){.registers = {0, 0, chunks, cycles, 0, failing, 0}};
    for (int i = 0; i < TASKS; i++) l->tasks[i] = (krt_task){count_chunk, 0, 3, CHUNKS, CYCLES, WIDTH};
    l->run = (krt_run){.tasks = l->tasks, .task_count = TASKS, .arguments = arguments, .registers = l->registers,
                       .register_count = REGISTERS, .externals = l->externals, .external_count = 1,
                       .block = l->block, .block_size = 3, .thread_pool = thread_pool, .scratch = l->scratch,
                       .scratch_stride = 64, .timestamps = l->timestamps};
    l->externals[0] = counts;
    krt_run_reset(&l->run);
    return &l->run;
}

static int32_t finish_run(krt_run *run) {
    int32_t status;
    while ((status = krt_run_resume(run)) == KRT_PAUSED) {}
    return status;
}

static void check_counts(const int64_t *counts, int64_t chunks, int64_t times) {
    for (int64_t i = 0; i < MAX_CHUNKS; i++) CHECK(counts[i] == (i < chunks ? times : 0));
}

static krt_thread_pool *thread_pool;

/* Tasks that are too small to run in parallel, that run in parallel, and that are run in portions. */
static void *run_lists(void *seed) {
    for (int iteration = 0; iteration < 40; iteration++) {
        int64_t counts[MAX_CHUNKS] = {0}, chunks = draw_random(seed, MAX_CHUNKS),
                cycles = 10LL << 12 * draw_random(seed, 4);
        int64_t failing = chunks && !draw_random(seed, 4) ? draw_random(seed, chunks) : NEVER;
        list l;
        CHECK(finish_run(build_run(&l, thread_pool, counts, chunks, cycles, failing)) ==
              (failing == NEVER ? 0 : FAILED));
        CHECK(l.run.next_task == (failing == NEVER ? TASKS : 2));
        if (failing != NEVER) continue;
        check_counts(counts, chunks, TASKS);
        for (int i = 1; i < 2 * TASKS; i++) CHECK(l.timestamps[i - 1] <= l.timestamps[i]);
    }
    return NULL;
}

/* Counts one more than the whole phase before, which it also sees in the scratch. */
static int32_t check_previous_phase(const int64_t *arguments, int64_t chunk, char *scratch) {
    int64_t *counts = (int64_t *)(intptr_t)arguments[0], phase_width = arguments[2], phase = chunk / phase_width;
    for (int64_t i = 0; i < phase_width && phase; i++) {
        CHECK(counts[(phase - 1) * phase_width + i] == phase);
        CHECK(scratch[(phase - 1) % 2 * phase_width + i] == (char)phase);
    }
    if (chunk % 7 == 0) nanosleep(&(struct timespec){0, 20000}, NULL);
    counts[chunk] += phase + 1;
    scratch[phase % 2 * phase_width + chunk % phase_width] = (char)(phase + 1);
    return chunk == arguments[1] ? FAILED : 0;
}

static int32_t thread_count;

static void *run_phases(void *seed) {
    static const krt_argument arguments[] = {{COUNTS, ZERO}, {FAILING, ZERO}, {WIDTH, ZERO}};
    for (int iteration = 0; iteration < 40; iteration++) {
        int64_t counts[MAX_CHUNKS] = {0}, phase_width = 1 + draw_random(seed, thread_count),
                phase_count = draw_random(seed, MAX_CHUNKS / phase_width);
        int64_t failing = phase_count && !draw_random(seed, 4) ? draw_random(seed, phase_count * phase_width) : NEVER;
        list l;
        krt_run *run =
            build_run(&l, thread_pool, counts, phase_count * phase_width, 10LL << 12 * draw_random(seed, 4), failing);
        l.registers[WIDTH] = phase_width;
        l.tasks[0].kernel = check_previous_phase;
        run->arguments = arguments;
        run->task_count = 1;
        CHECK(finish_run(run) == (failing == NEVER ? 0 : FAILED));
        for (int64_t i = 0; i < MAX_CHUNKS; i++) {
            int64_t phase = i / phase_width, last = failing == NEVER ? phase_count : failing / phase_width;
            if (failing == NEVER || phase != last) CHECK(counts[i] == (phase < last ? phase + 1 : 0));
        }
    }
    return NULL;
}

static void test_run_pauses_within_long_task(void) {
    int64_t counts[MAX_CHUNKS] = {0};
    list l;
    krt_run *run = build_run(&l, thread_pool, counts, MAX_CHUNKS, 1LL << 40, NEVER);
    l.registers[PAUSE_NS] = 4000000;
    CHECK(krt_run_resume(run) == KRT_PAUSED && run->next_task == 0 && run->next_chunk > 0);
    l.registers[PAUSE_NS] = 0;
    CHECK(finish_run(run) == 0);
    check_counts(counts, MAX_CHUNKS, TASKS);
}

static void test_run_iterations_stops_on_condition(void) {
    int64_t counts[2][MAX_CHUNKS] = {{0}}, started_count, start = (int64_t)(intptr_t)counts;
    list l;
    krt_run *run = build_run(&l, thread_pool, NULL, 1, 10, NEVER);
    CHECK(!krt_run_iterations(run, &(krt_cursor){start, 8, sizeof counts[0]}, -1, 5, &started_count) &&
          started_count == 5);
    for (int i = 0; i < 12; i++) CHECK(counts[i % 2][i / 2] == (i / 2 < 5 && i % 2 == i / 2 % 2 ? TASKS : 0));
    counts[0][9] = -TASKS;
    CHECK(!krt_run_iterations(run, &(krt_cursor){start + 8 * 7, 8, 0}, 0, 5, &started_count) && started_count == 3);
}

static void test_run_succeeds_in_forked_child(void) {
#ifndef __SANITIZE_THREAD__ /* which cannot follow threads across a fork */
    int status;
    pid_t child = fork();
    if (!child) {
        run_lists(&(uint64_t){9});
        krt_thread_pool_destroy(thread_pool);
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
#endif
}

void test_runner(void) {
    for (int32_t workers = 1; workers <= WORKERS; workers++) {
        thread_pool = krt_thread_pool_create(workers);
        run_lists(&(uint64_t){8});
        run_on_threads(run_lists);
        thread_count = workers;
        run_phases(&(uint64_t){8});
        run_on_threads(run_phases);
        test_run_pauses_within_long_task();
        test_run_iterations_stops_on_condition();
        test_run_succeeds_in_forked_child();
        krt_thread_pool_destroy(thread_pool);
    }
}

static krt_failure wait_for_stream(krt_stream *stream) {
    krt_event *event = krt_event_create();
    krt_failure failure;
    CHECK(!krt_stream_signal(stream, event, 1) && krt_event_wait(event, 1, -1, &failure));
    krt_event_destroy(event);
    return failure;
}

/* Two streams alternate on the same counts, ordered by one event alone. */
static void *alternate_streams(void *seed) {
    enum { TURNS = 12 };
    int64_t counts[MAX_CHUNKS] = {0}, chunks = draw_random(seed, MAX_CHUNKS);
    list lists[TURNS];
    krt_stream *streams[] = {krt_stream_create(), krt_stream_create()};
    krt_event *iteration = krt_event_create();
    for (int i = 0; i < TURNS; i++) {
        CHECK(!krt_stream_wait(streams[i % 2], iteration, i));
        CHECK(
            !krt_stream_run(streams[i % 2], build_run(&lists[i], thread_pool, counts, chunks, 1 << 20, NEVER), i + 1));
        CHECK(!krt_stream_signal(streams[i % 2], iteration, i + 1));
    }
    for (int i = 0; i < 2; i++) krt_stream_destroy(streams[i]);
    check_counts(counts, chunks, TURNS * TASKS);
    krt_event_destroy(iteration);
    return NULL;
}

static void test_stream_propagates_failure_until_recovered(void) {
    int64_t failed[MAX_CHUNKS] = {0}, counts[MAX_CHUNKS] = {0};
    list bad, good;
    krt_stream *first = krt_stream_create(), *second = krt_stream_create();
    krt_event *event = krt_event_create();
    krt_failure failure;
    CHECK(!krt_event_wait(event, 1, 1000, &failure));
    krt_stream_wait(second, event, 1);
    krt_stream_run(second, build_run(&good, thread_pool, counts, 9, 1 << 20, NEVER), 1);
    krt_stream_run(first, build_run(&bad, thread_pool, failed, 9, 1 << 20, 4), 2);
    krt_stream_signal(first, event, 1);
    failure = wait_for_stream(second);
    CHECK(failure.token == 2 && failure.task == 2 && failure.status == FAILED);
    check_counts(counts, 9, 0);
    krt_stream_recover(second, 7);
    CHECK(wait_for_stream(second).token == 2);
    krt_stream_recover(second, 2);
    krt_stream_run(second, &good.run, 3);
    CHECK(wait_for_stream(second).token == 0 && wait_for_stream(first).token == 2);
    check_counts(counts, 9, TASKS);
    krt_stream_destroy(first);
    krt_stream_destroy(second);
    krt_event_destroy(event);
}

void test_streams(void) {
    thread_pool = krt_thread_pool_create(WORKERS);
    run_on_threads(alternate_streams);
    test_stream_propagates_failure_until_recovered();
    krt_thread_pool_destroy(thread_pool);
}
