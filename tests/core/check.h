/* What the core's tests share. `make sanitize` builds and runs them. */
#include "internal.h"

#include <stdio.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s is false\n", __FILE__, __LINE__, #condition), abort()))

/* A seeded number in [0, end). */
static inline int64_t draw_random(uint64_t *seed, int64_t end) {
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (int64_t)(*seed >> 33) % end;
}

enum { THREADS = 4 };

/* Runs the body on that many threads at once. Each is given a seed of its own. */
void run_on_threads(void *(*body)(void *seed));

void test_pool(void), test_bind(void), test_runner(void), test_streams(void);
