/* Events and streams. */
#include "internal.h"

#include <errno.h>
#include <string.h>
#include <time.h>

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    _Atomic int fork_count;
} monitor;

static void monitor_init(monitor *m) {
    pthread_mutex_init(&m->lock, NULL);
    pthread_cond_init(&m->changed, NULL);
    atomic_store(&m->fork_count, krt_get_fork_count());
}

static void monitor_enter(monitor *m) {
    if (atomic_load(&m->fork_count) != krt_get_fork_count()) {
        krt_lock_process();
        if (atomic_load(&m->fork_count) != krt_get_fork_count()) monitor_init(m);
        krt_unlock_process();
    }
    pthread_mutex_lock(&m->lock);
}

static void monitor_leave(monitor *m) { pthread_mutex_unlock(&m->lock); }

static void monitor_notify_and_leave(monitor *m) {
    pthread_cond_broadcast(&m->changed);
    monitor_leave(m);
}

static void monitor_destroy(monitor *m) {
    monitor_enter(m);
    monitor_leave(m);
    pthread_mutex_destroy(&m->lock);
    pthread_cond_destroy(&m->changed);
}

struct krt_event {
    monitor monitor;
    int64_t value;
    krt_failure failure;
};

krt_event *krt_event_create(void) {
    krt_event *event = calloc(1, sizeof *event);
    if (event) monitor_init(&event->monitor);
    return event;
}

void krt_event_destroy(krt_event *event) {
    monitor_destroy(&event->monitor);
    free(event);
}

static void signal_event(krt_event *event, int64_t value, krt_failure failure) {
    monitor_enter(&event->monitor);
    if (value > event->value) event->value = value;
    if (!event->failure.token) event->failure = failure;
    monitor_notify_and_leave(&event->monitor);
}

/* macOS times condition variables by the wall clock only. */
static struct timespec compute_deadline(int64_t nanoseconds) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    nanoseconds += time.tv_nsec;
    return (struct timespec){time.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

int32_t krt_event_wait(krt_event *event, int64_t value, int64_t nanoseconds, krt_failure *failure) {
    monitor *m = &event->monitor;
    struct timespec deadline = compute_deadline(nanoseconds);
    monitor_enter(m);
    for (int error = 0; event->value < value && !error;)
        error = nanoseconds < 0 ? pthread_cond_wait(&m->changed, &m->lock)
                                : pthread_cond_timedwait(&m->changed, &m->lock, &deadline);
    int32_t reached = event->value >= value;
    *failure = event->failure;
    monitor_leave(m);
    return reached;
}

typedef enum { RUN, WAIT, SIGNAL, RECOVER } command_kind;

typedef struct command {
    command_kind kind;
    krt_event *event;
    int64_t operand; /* a token, or the event's value */
    struct command *next;
    krt_run run;
    int64_t storage[]; /* the run's registers, followed by its argument block */
} command;

struct krt_stream {
    monitor monitor;
    command *head, *tail;
    bool started, closing;
    int started_at_fork_count;
    pthread_t thread;
};

/* The stream's failure after the command, given the one before it. */
static krt_failure execute_command(command *c, krt_failure failure) {
    krt_failure found = {0, 0, 0};
    switch (c->kind) {
    case RUN:
        if (failure.token) break;
        while ((found.status = krt_run_resume(&c->run)) == KRT_PAUSED) {}
        if (found.status) found = (krt_failure){c->operand, c->run.next_task, found.status};
        break;
    case WAIT: krt_event_wait(c->event, c->operand, -1, &found); break;
    case SIGNAL: signal_event(c->event, c->operand, failure); break;
    case RECOVER: return failure.token == c->operand ? found : failure;
    }
    return failure.token ? failure : found;
}

static command *dequeue_command(krt_stream *stream) {
    monitor_enter(&stream->monitor);
    while (!stream->head && !stream->closing) pthread_cond_wait(&stream->monitor.changed, &stream->monitor.lock);
    command *next = stream->head;
    if (next) stream->head = next->next;
    monitor_leave(&stream->monitor);
    return next;
}

static void *run_commands(void *stream) {
    krt_failure failure = {0, 0, 0};
    for (command *c; (c = dequeue_command(stream)); free(c)) failure = execute_command(c, failure);
    return NULL;
}

static bool has_thread(const krt_stream *stream) {
    return stream->started && stream->started_at_fork_count == krt_get_fork_count();
}

static command *create_command(command_kind kind, krt_event *event, int64_t operand, size_t storage_count) {
    command *c = malloc(sizeof *c + storage_count * sizeof(int64_t));
    if (c) *c = (command){.kind = kind, .event = event, .operand = operand};
    return c;
}

static int32_t enqueue_command(krt_stream *stream, command *c) {
    if (!c) return ENOMEM;
    int error = 0;
    monitor_enter(&stream->monitor);
    if (!has_thread(stream)) {
        stream->head = NULL; /* a parent's queue may have been forked in mid-update */
        error = krt_spawn_thread(&stream->thread, run_commands, stream);
        stream->started = !error;
        stream->started_at_fork_count = krt_get_fork_count();
    }
    if (error) free(c);
    else *(stream->head ? &stream->tail->next : &stream->head) = c;
    stream->tail = error ? NULL : c;
    monitor_notify_and_leave(&stream->monitor);
    return error;
}

krt_stream *krt_stream_create(void) {
    krt_stream *stream = calloc(1, sizeof *stream);
    if (stream) monitor_init(&stream->monitor);
    return stream;
}

void krt_stream_destroy(krt_stream *stream) {
    monitor_enter(&stream->monitor);
    stream->closing = true;
    monitor_notify_and_leave(&stream->monitor);
    if (has_thread(stream)) pthread_join(stream->thread, NULL);
    monitor_destroy(&stream->monitor);
    free(stream);
}

int32_t krt_stream_run(krt_stream *stream, const krt_run *run, int64_t token) {
    command *c = create_command(RUN, NULL, token, (size_t)run->register_count + (size_t)run->block_size);
    if (c) {
        c->run = *run;
        c->run.registers = memcpy(c->storage, run->registers, (size_t)run->register_count * sizeof(int64_t));
        c->run.block = c->storage + run->register_count;
        krt_run_reset(&c->run);
    }
    return enqueue_command(stream, c);
}

int32_t krt_stream_wait(krt_stream *stream, krt_event *event, int64_t value) {
    return enqueue_command(stream, create_command(WAIT, event, value, 0));
}

int32_t krt_stream_signal(krt_stream *stream, krt_event *event, int64_t value) {
    return enqueue_command(stream, create_command(SIGNAL, event, value, 0));
}

int32_t krt_stream_recover(krt_stream *stream, int64_t token) {
    return enqueue_command(stream, create_command(RECOVER, NULL, token, 0));
}
