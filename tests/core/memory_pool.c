/* The pool, against a map of which units are taken. */
#include "check.h"

#include <string.h>

enum { UNITS = 256, SLOTS = 40 };

typedef struct {
    char *start;
    int64_t size;
} block;

/* Returns the first of the smallest gaps that fit the request, or -1. Also finds the largest gap. */
static int64_t find_best_gap(const bool *taken, int64_t units, int64_t *largest) {
    int64_t best = -1, best_length = UNITS + 1;
    *largest = 0;
    for (int64_t start = 0, end; start < UNITS; start = end + 1) {
        for (end = start; end < UNITS && !taken[end];) end++;
        if (end - start >= units && end - start < best_length) best = start, best_length = end - start;
        if (end - start > *largest) *largest = end - start;
    }
    return best;
}

static int64_t count_units(int64_t size, int64_t unit) { return size ? (size + unit - 1) / unit : 1; }

static void free_block(krt_pool *pool, block *allocation, char mark) {
    for (int64_t i = 0; i < allocation->size; i += 61) CHECK(allocation->start[i] == mark);
    krt_pool_free(pool, allocation->start, allocation->size);
    allocation->start = NULL;
}

static void test_pool_matches_reference_allocator(uint64_t seed, int64_t unit) {
    krt_pool *pool = krt_pool_create(UNITS * unit + unit / 2, unit);
    char *base = krt_pool_allocate(pool, 0);
    CHECK(base && (uintptr_t)base % (uintptr_t)unit == 0);
    krt_pool_free(pool, base, 0);
    bool taken[UNITS] = {false};
    block blocks[SLOTS] = {{NULL, 0}};
    int64_t in_use = 0, peak = 1, largest;
    for (int iteration = 0; iteration < 2000; iteration++) {
        int64_t slot = draw_random(&seed, SLOTS);
        block *allocation = &blocks[slot];
        if (allocation->start) {
            memset(taken + (allocation->start - base) / unit, false, (size_t)count_units(allocation->size, unit));
            in_use -= count_units(allocation->size, unit);
            free_block(pool, allocation, (char)(slot + 1));
        } else {
            allocation->size = draw_random(&seed, 10) ? draw_random(&seed, 24 * unit) : 0;
            int64_t units = count_units(allocation->size, unit), start = find_best_gap(taken, units, &largest);
            allocation->start = krt_pool_allocate(pool, allocation->size);
            CHECK(allocation->start == (start < 0 ? NULL : base + start * unit));
            if (start < 0) continue;
            memset(taken + start, true, (size_t)units);
            memset(allocation->start, (int)slot + 1, (size_t)allocation->size);
            if ((in_use += units) > peak) peak = in_use;
        }
        if (!draw_random(&seed, 100)) krt_pool_trim(pool);
        find_best_gap(taken, 1, &largest);
        krt_pool_stats stats = krt_pool_get_stats(pool);
        CHECK(stats.capacity == UNITS * unit && stats.in_use == in_use * unit);
        CHECK(stats.peak == peak * unit && stats.largest_free == largest * unit);
    }
    CHECK(!krt_pool_allocate(pool, -1) && !krt_pool_allocate(pool, INT64_MAX));
    krt_pool_destroy(pool);
}

static krt_pool *shared;

static void *allocate_and_free(void *seed) {
    char mark = (char)(*(uint64_t *)seed + 1);
    for (int iteration = 0; iteration < 2000; iteration++) {
        block allocation = {NULL, draw_random(seed, 9000)};
        CHECK((allocation.start = krt_pool_allocate(shared, allocation.size)));
        memset(allocation.start, mark, (size_t)allocation.size);
        if (iteration % 500 == 0) krt_pool_trim(shared);
        free_block(shared, &allocation, mark);
    }
    return NULL;
}

void test_pool(void) {
    for (uint64_t seed = 0; seed < 6; seed++) test_pool_matches_reference_allocator(seed, 1 << 2 * seed);
    shared = krt_pool_create(1 << 20, 64);
    run_on_threads(allocate_and_free);
    CHECK(krt_pool_get_stats(shared).largest_free == 1 << 20);
    krt_pool_destroy(shared);
    CHECK(!krt_pool_create(INT64_MAX / 2, 64));
}
