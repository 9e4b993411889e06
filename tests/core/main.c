#include "check.h"

#include <unistd.h>

enum { TIMEOUT_SECONDS = 300 }; /* only a hang comes near it */

void run_on_threads(void *(*body)(void *seed)) {
    pthread_t threads[THREADS];
    uint64_t seeds[THREADS];
    for (int i = 0; i < THREADS; i++) {
        seeds[i] = (uint64_t)i;
        CHECK(!krt_spawn_thread(&threads[i], body, &seeds[i]));
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

int main(int count, char **arguments) {
    (void)count;
    alarm(TIMEOUT_SECONDS);
    test_pool();
    test_bind();
    test_runner();
    test_streams();
    printf("%s passed\n", arguments[0]);
}
