/* The C core of kernelrt: memory, threads and the task runner. It does no maths.
 *
 * cffi reads this header, without its preprocessor lines, so it holds plain declarations only.
 * A function that returns a pointer returns NULL when the system has no memory for it.
 * Every object survives fork(): a child rebuilds its threads when it first needs them.
 */
#ifndef KERNELRT_H
#define KERNELRT_H

#include <stdint.h>

/* Nanoseconds on the monotonic clock of the tasks' timestamps. */
int64_t krt_get_time_ns(void);

/* ---- Memory pool --------------------------------------------------------------------------------
 * A best-fit, coalescing allocator over reserved address space. Pages are committed when first
 * touched, as huge pages where the system offers them. No bookkeeping lives inside the blocks.
 * All functions are thread-safe.
 */
typedef struct krt_pool krt_pool;

typedef struct {
    int64_t capacity;
    int64_t in_use; /* bytes allocated, each block rounded up to the alignment */
    int64_t peak;   /* the highest in_use so far */
    int64_t largest_free;
} krt_pool_stats;

/* `alignment` is a power of two, 2 MiB at most. `capacity` is rounded down to it. */
krt_pool *krt_pool_create(int64_t capacity, int64_t alignment);
/* Unmaps every block, returned or not. */
void krt_pool_destroy(krt_pool *pool);
/* NULL when no free extent is large enough, or the system refuses the memory.
 * A size of zero still takes one aligned unit. */
void *krt_pool_allocate(krt_pool *pool, int64_t size);
/* `size` is the one that the block was allocated with. Never fails. */
void krt_pool_free(krt_pool *pool, void *block, int64_t size);
/* Gives the pages of all free extents back to the system, and with glibc those of the heap too. */
void krt_pool_trim(krt_pool *pool);
krt_pool_stats krt_pool_get_stats(krt_pool *pool);

/* Forbids writing to complete pages, and unless `readable` reading them too. Returns 0, or an errno. */
int32_t krt_protect_pages(void *pages, int64_t size, int32_t readable);
/* Gives the complete pages inside the range back to the system. Their contents are lost. */
void krt_discard_pages(void *start, int64_t size);
/* Returns an executable copy of `code` at a page boundary, or NULL with errno set. */
void *krt_map_code(const void *code, int64_t size);
void krt_unmap_code(void *start, int64_t size);
/* Returns the address of a global symbol of this process, or NULL. */
void *krt_find_symbol(const char *name);

/* ---- Bind ---------------------------------------------------------------------------------------
 * A straight-line program over int64 registers that converts the values of a model's symbols into
 * offsets, arguments and chunk counts, and checks what was assumed about them.
 */
enum krt_opcode {
    KRT_ADD,
    KRT_MULTIPLY,
    KRT_FLOOR_DIVIDE, /* gives 0 for a divisor of 0 */
    KRT_MINIMUM,
    KRT_MAXIMUM,
    KRT_REQUIRE_EQUAL, /* the three requirements compare left with right and write nothing */
    KRT_REQUIRE_UNEQUAL,
    KRT_REQUIRE_AT_LEAST
};

typedef struct {
    int32_t opcode, result, left, right; /* an opcode and three register indices */
} krt_instruction;

/* Returns how many instructions succeeded: `count`, unless one overflowed or was not met. */
int64_t krt_bind(const krt_instruction *instructions, int64_t count, int64_t *registers);

/* ---- Thread pool --------------------------------------------------------------------------------
 * A thread pool runs the chunks of one task at a time. The thread that runs the task list is worker 0;
 * the others start on first use and sleep when there is no work. A list that finds the thread pool busy
 * runs on its own thread alone, with the same results.
 */
typedef struct krt_thread_pool krt_thread_pool;

krt_thread_pool *krt_thread_pool_create(int32_t threads);
/* No run may be using the thread pool. */
void krt_thread_pool_destroy(krt_thread_pool *thread_pool);

/* ---- Task runner --------------------------------------------------------------------------------
 * A kernel computes one chunk of a task. Chunks run in any order, on any worker, each once.
 * `scratch` belongs to the worker. The result is 0, or a positive status that fails the run.
 * A task may instead have its chunks in phases. A chunk then sees all that earlier phases wrote,
 * and they all have the same scratch.
 */
typedef int32_t (*krt_kernel)(const int64_t *arguments, int64_t chunk, char *scratch);

typedef struct {
    int32_t base, offset; /* register indices; the argument is the sum of the two */
} krt_argument;

typedef struct {
    krt_kernel kernel;
    int32_t first_argument, argument_count;
    int32_t chunks; /* register: how many chunks; with none, the task is skipped */
    int32_t cycles; /* register: a rough cost, which decides whether the task runs in parallel */
    int32_t phase_width;  /* register: the chunks in each phase, no more than the workers; or 0 for no phases */
} krt_task;

/* One run of a task list. The caller owns everything that it points to. One thread at a time may
 * use it; concurrent runs share `tasks` and `arguments`, and nothing else. */
typedef struct {
    const krt_task *tasks;
    int32_t task_count;
    const krt_argument *arguments;
    int64_t *registers;    /* as krt_bind left them; the first `external_count` are set by krt_run_reset */
    int32_t register_count;
    void *const *externals; /* the addresses of the inputs, followed by those of the outputs */
    int32_t external_count, input_count;
    int64_t *block;        /* space for the longest argument list */
    int32_t block_size;
    krt_thread_pool *thread_pool;
    char *scratch;         /* worker w's begins at scratch + w * scratch_stride */
    int64_t scratch_stride;
    int64_t *timestamps;       /* NULL, or space for each task's start and end */
    int64_t *worker_timestamps; /* NULL, or zeros for worker w's start and end in task t, at 2 * (w * worker_pitch + t).
                             * They stay zero in a task that runs serially, and for a worker that gets none of it. */
    int32_t worker_pitch;
    int32_t never_pauses;  /* for a list that overwrites its inputs, and so must not be left half done */
    int32_t next_task;     /* after a failure, the task that failed */
    int64_t next_chunk;    /* of that task, if the run paused within it */
} krt_run;

enum { KRT_PAUSED = -1 };

/* Returns 1 if an output shares a byte with another external. External i has `byte_counts[i]` bytes. */
int32_t krt_run_has_overlap(const krt_run *run, const int64_t *byte_counts);
/* Returns 1 if the estimated cycles of all tasks add up to less than `limit`. */
int32_t krt_run_is_shorter(const krt_run *run, int64_t limit);
/* Rewinds the run, and copies `externals` into its first registers. */
void krt_run_reset(krt_run *run);
/* Runs tasks in order. Returns 0 at the end, a kernel's status, or KRT_PAUSED at the first task
 * boundary after about 50 ms, or within a task far longer than that; call it again to go on. */
int32_t krt_run_resume(krt_run *run);
/* krt_run_reset, then krt_run_resume: one call serves a short run. */
int32_t krt_run_start(krt_run *run);

/* In iteration t of a loop, an input or an output is at start + t * step + (t % 2) * ping_pong_offset. */
typedef struct {
    int64_t start, step, ping_pong_offset;
} krt_cursor;

/* Runs the list `count` times, with a cursor for each external. Unless `condition` is negative, it stops after an
 * iteration that leaves that external's first byte zero. It also stops, with that status, where an iteration fails or
 * pauses. `started_count` is set to the iterations that it began. */
int32_t krt_run_iterations(krt_run *run, const krt_cursor *cursors, int32_t condition, int64_t count,
                           int64_t *started_count);

/* ---- Events and streams -------------------------------------------------------------------------
 * An event is a counter that only rises, and carries a failure to whoever waits. A stream is an
 * ordered queue with a thread. When a run in it fails, or an event that it waits for carries a
 * failure, the stream holds that failure: it skips later runs and hands the failure to each event
 * that it signals, until krt_stream_recover. Whatever a command names must outlive the command.
 * A forked child starts with empty streams.
 */
typedef struct krt_event krt_event;
typedef struct krt_stream krt_stream;

typedef struct {
    int64_t token;  /* which run failed; 0 means that none did */
    int32_t task;   /* the index of its task that failed */
    int32_t status; /* what that task's kernel returned */
} krt_failure;

krt_event *krt_event_create(void);
void krt_event_destroy(krt_event *event);
/* Waits for the counter to reach `value`: at most `nanoseconds`, or for ever if that is negative.
 * Returns 1, with `failure` filled in, or 0 when the time ran out. */
int32_t krt_event_wait(krt_event *event, int64_t value, int64_t nanoseconds, krt_failure *failure);

krt_stream *krt_stream_create(void);
/* Finishes what is queued first. */
void krt_stream_destroy(krt_stream *stream);
/* Each of these queues a command and returns 0, or an errno when memory or threads have run out. */
int32_t krt_stream_wait(krt_stream *stream, krt_event *event, int64_t value);
int32_t krt_stream_signal(krt_stream *stream, krt_event *event, int64_t value);
/* Copies the run with its registers and externals, so the caller may bind and queue it again at once. */
int32_t krt_stream_run(krt_stream *stream, const krt_run *run, int64_t token);
/* Clears the stream's failure if it has this `token`. */
int32_t krt_stream_recover(krt_stream *stream, int64_t token);

#endif
