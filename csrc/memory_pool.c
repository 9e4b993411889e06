/* The memory pool: an address-ordered array of free extents over one mapping. */
#include "internal.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

enum { HUGE_PAGE = 2 << 20 };

typedef struct {
    int64_t start, end;
} extent;

struct krt_pool {
    char *mapping, *base;
    int64_t alignment;
    krt_pool_stats stats;
    int64_t touched_end; /* no page past this offset is committed */
    int64_t writable_end; /* the rest of the mapping is only reserved, and counts against no limit on data */
    int64_t block_count;
    extent *free;
    int64_t free_count, free_capacity;
};

static int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) & -unit; }

static int64_t align_block_size(const krt_pool *pool, int64_t size) {
    return round_up(size ? size : 1, pool->alignment);
}

static void advise_huge_pages(char *start, int64_t size) {
#ifdef MADV_HUGEPAGE
    madvise(start, (size_t)size, MADV_HUGEPAGE);
#else
    (void)start, (void)size;
#endif
}

krt_pool *krt_pool_create(int64_t capacity, int64_t alignment) {
    capacity &= -alignment;
    krt_pool *pool = malloc(sizeof *pool);
    extent *free_extents = malloc(sizeof *free_extents);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *mapping = mmap(NULL, (size_t)capacity + HUGE_PAGE, PROT_NONE, flags, -1, 0);
    if (!pool || !free_extents || mapping == MAP_FAILED) {
        if (mapping != MAP_FAILED) munmap(mapping, (size_t)capacity + HUGE_PAGE);
        free(free_extents);
        free(pool);
        return NULL;
    }
    free_extents[0] = (extent){0, capacity};
    *pool = (krt_pool){
        .mapping = mapping,
        .base = mapping + (-(uintptr_t)mapping & (HUGE_PAGE - 1)),
        .alignment = alignment,
        .stats.capacity = capacity,
        .free = free_extents,
        .free_count = 1,
        .free_capacity = 1,
    };
    advise_huge_pages(pool->base, capacity);
    return pool;
}

void krt_pool_destroy(krt_pool *pool) {
    munmap(pool->mapping, (size_t)pool->stats.capacity + HUGE_PAGE);
    free(pool->free);
    free(pool);
}

static void remove_extent(krt_pool *pool, int64_t index) {
    pool->free_count--;
    memmove(pool->free + index, pool->free + index + 1, (size_t)(pool->free_count - index) * sizeof(extent));
}

/* n blocks leave at most n + 1 gaps. Reserving them now is what lets krt_pool_free never fail. */
static bool reserve_extents(krt_pool *pool) {
    if (pool->free_capacity >= pool->block_count + 2) return true;
    int64_t capacity = 2 * (pool->block_count + 2);
    extent *grown = realloc(pool->free, (size_t)capacity * sizeof(extent));
    if (!grown) return false;
    pool->free = grown;
    pool->free_capacity = capacity;
    return true;
}

static int64_t find_best_fit(const krt_pool *pool, int64_t size) {
    int64_t best = -1, best_size = INT64_MAX;
    for (int64_t i = 0; i < pool->free_count && best_size != size; i++) {
        int64_t available = pool->free[i].end - pool->free[i].start;
        if (available >= size && available < best_size) best = i, best_size = available;
    }
    return best;
}

static bool make_writable(krt_pool *pool, int64_t end) {
    if (end <= pool->writable_end) return true;
    end = round_up(end, HUGE_PAGE);
    if (end > pool->stats.capacity) end = pool->stats.capacity;
    size_t size = (size_t)(end - pool->writable_end);
    if (mprotect(pool->base + pool->writable_end, size, PROT_READ | PROT_WRITE)) return false;
    pool->writable_end = end;
    return true;
}

void *krt_pool_allocate(krt_pool *pool, int64_t size) {
    if (size < 0 || size > pool->stats.capacity) return NULL;
    size = align_block_size(pool, size);
    char *block = NULL;
    krt_lock_process();
    int64_t index = find_best_fit(pool, size);
    if (index >= 0 && reserve_extents(pool) && make_writable(pool, pool->free[index].start + size)) {
        extent *source = &pool->free[index];
        block = pool->base + source->start;
        source->start += size;
        if (source->start > pool->touched_end) pool->touched_end = source->start;
        if (source->start == source->end) remove_extent(pool, index);
        pool->block_count++;
        pool->stats.in_use += size;
        if (pool->stats.in_use > pool->stats.peak) pool->stats.peak = pool->stats.in_use;
    }
    krt_unlock_process();
    return block;
}

static int64_t find_extent_after(const krt_pool *pool, int64_t offset) {
    int64_t low = 0, high = pool->free_count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (pool->free[middle].start > offset) high = middle;
        else low = middle + 1;
    }
    return low;
}

void krt_pool_free(krt_pool *pool, void *block, int64_t size) {
    size = align_block_size(pool, size);
    extent freed = {(char *)block - pool->base, (char *)block - pool->base + size};
    krt_lock_process();
    int64_t index = find_extent_after(pool, freed.start);
    if (index < pool->free_count && pool->free[index].start == freed.end) {
        freed.end = pool->free[index].end;
        remove_extent(pool, index);
    }
    if (index > 0 && pool->free[index - 1].end == freed.start) {
        pool->free[index - 1].end = freed.end;
    } else {
        memmove(pool->free + index + 1, pool->free + index, (size_t)(pool->free_count - index) * sizeof(extent));
        pool->free[index] = freed;
        pool->free_count++;
    }
    pool->block_count--;
    pool->stats.in_use -= size;
    krt_unlock_process();
}

void krt_discard_pages(void *start, int64_t size) {
    int64_t page = sysconf(_SC_PAGESIZE), skipped = (int64_t)(-(uintptr_t)start & (uintptr_t)(page - 1));
    if (size - skipped >= page) madvise((char *)start + skipped, (size_t)((size - skipped) & -page), MADV_DONTNEED);
}

void krt_pool_trim(krt_pool *pool) {
    krt_lock_process();
    int64_t committed_end = round_up(pool->touched_end, HUGE_PAGE);
    for (int64_t i = 0; i < pool->free_count; i++) {
        extent gap = pool->free[i];
        krt_discard_pages(pool->base + gap.start, (gap.end < committed_end ? gap.end : committed_end) - gap.start);
        if (gap.end == pool->stats.capacity) pool->touched_end = gap.start;
    }
    krt_unlock_process();
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

krt_pool_stats krt_pool_get_stats(krt_pool *pool) {
    krt_lock_process();
    krt_pool_stats stats = pool->stats;
    for (int64_t i = 0; i < pool->free_count; i++) {
        int64_t size = pool->free[i].end - pool->free[i].start;
        if (size > stats.largest_free) stats.largest_free = size;
    }
    krt_unlock_process();
    return stats;
}

int32_t krt_protect_pages(void *pages, int64_t size, int32_t readable) {
    return mprotect(pages, (size_t)size, readable ? PROT_READ : PROT_NONE) ? errno : 0;
}

void *krt_map_code(const void *code, int64_t size) {
    char *start = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
    memcpy(start, code, (size_t)size);
    if (mprotect(start, (size_t)size, PROT_READ | PROT_EXEC)) {
        int error = errno;
        munmap(start, (size_t)size);
        errno = error;
        return NULL;
    }
    __builtin___clear_cache(start, start + size);
    return start;
}

void krt_unmap_code(void *start, int64_t size) { munmap(start, (size_t)size); }
