/* The clock, fork bookkeeping, thread creation and symbol lookup. */
#include "internal.h"

#include <dlfcn.h>
#include <signal.h>
#include <time.h>

static pthread_mutex_t process_lock = PTHREAD_MUTEX_INITIALIZER;
static int fork_count;

void krt_lock_process(void) { pthread_mutex_lock(&process_lock); }

void krt_unlock_process(void) { pthread_mutex_unlock(&process_lock); }

int krt_get_fork_count(void) { return fork_count; }

static void enter_child(void) {
    fork_count++;
    krt_unlock_process();
}

__attribute__((constructor)) static void register_fork_handlers(void) {
    pthread_atfork(krt_lock_process, krt_unlock_process, enter_child);
}

int64_t krt_get_time_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int krt_spawn_thread(pthread_t *thread, void *(*body)(void *), void *argument) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(thread, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error;
}

void *krt_find_symbol(const char *name) { return dlsym(dlopen(NULL, RTLD_LAZY), name); }
