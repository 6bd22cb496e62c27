#define _GNU_SOURCE
#include "move.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum {
    STEP = 64 << 10,           /* hashed and then copied, so it is fetched from memory once */
    STRAIGHT_STEP = 256 << 10, /* with its source in the page cache, it fits a core's own cache */
    DIRECT_STEP = 4 << 20,     /* a disk is kept busy only by long reads */
    LEAST_STRAIGHT = 32 << 10, /* shorter reads are better joined in scratch */
    LEAST_GATHERED = 128,      /* below this, the kernel's cost for each run outweighs the saved copy */
    AHEAD = 2048,              /* of a run's target is fetched before its turn */
    MOST_RUNS = 1024,          /* IOV_MAX */
};

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* `*sum += a * b`. False on overflow. */
static bool add_product(int64_t *sum, int64_t a, int64_t b) {
    int64_t product;
    return !__builtin_mul_overflow(a, b, &product) && !__builtin_add_overflow(*sum, product, sum);
}

static bool is_product(int64_t value, int64_t a, int64_t b) {
    int64_t product = 0;
    return add_product(&product, a, b) && product == value;
}

const char *parse_region(Region *region, const int64_t *row, int dim_count, int64_t length, const Span *target) {
    int64_t offset = row[1], width = row[3], span = width, size = width, low = row[2], high = row[2];
    if (offset < 0 || offset > length || width < 0) return "a region lies outside its read";
    bool fits = add_product(&high, width, 1);
    int kept = 0;
    for (int position = dim_count - 1; position >= 0; position--) {
        const int64_t *fields = row + REGION_FIELDS + DIM_FIELDS * position;
        Dim dim = {fields[0], fields[1], target ? fields[2] : 0, span};
        if (dim.count == 1) continue;
        if (dim.count < 1 || !span || dim.source_stride < span) return "a region's runs do not follow each other";
        if (!add_product(&span, dim.count - 1, dim.source_stride)) return "a region lies outside its read";
        fits = fits && add_product(dim.target_stride < 0 ? &low : &high, dim.count - 1, dim.target_stride);
        size *= dim.count; /* no more than the span */
        Dim *inner = region->dims + (kept ? kept - 1 : 0);
        if (!kept && dim.source_stride == width && (!target || dim.target_stride == width))
            width = size;
        else if (kept && is_product(dim.source_stride, inner->count, inner->source_stride) &&
                 is_product(dim.target_stride, inner->count, inner->target_stride))
            inner->count *= dim.count;
        else
            region->dims[kept++] = dim;
    }
    if (span > length - offset) return "a region lies outside its read";
    if (target && (!fits || !width || low < 0 || high > target->size)) return "a region lies outside its target";
    *region = (Region){target ? target->bytes + row[2] : NULL, offset, width, size, region->dims, kept};
    return NULL;
}

typedef struct {
    const Batch *batch;
    Outcome outcome;
    double clock;
    Hash hash;
    /* The part of the current read that is at hand. */
    const uint8_t *bytes;
    int64_t start, stop;
    /* The part of the source that was fetched last. */
    int file;
    Span held;
    int64_t held_from;
    const Span *next_buffer;
    int64_t ahead; /* bytes of the next reads that are in place already */
    /* Runs that the kernel is yet to copy. */
    struct iovec from[MOST_RUNS], to[MOST_RUNS];
    size_t from_count, to_count, gathered;
    bool gather_failed;
} Mover;

typedef void Visit(Mover *mover, uint8_t *to, const uint8_t *from, size_t size);
static Visit copy_run;

/* Adds the time since the last call to `seconds`. */
static void charge(Mover *mover, double *seconds) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    double before = mover->clock;
    mover->clock = (double)now.tv_sec + (double)now.tv_nsec / 1e9;
    if (seconds) *seconds += mover->clock - before;
}

/* Visits, in order, what the bytes at hand hold of a region's runs. */
static void walk(Mover *mover, Visit *visit, const Region *region, int dims, int64_t at, int64_t to) {
    if (!dims) {
        int64_t skipped = mover->start > at ? mover->start - at : 0;
        int64_t size = least(region->width, mover->stop - at) - skipped;
        if (size > 0)
            visit(mover, region->target ? region->target + to + skipped : NULL,
                  mover->bytes + (at + skipped - mover->start), (size_t)size);
        return;
    }
    const Dim *dim = region->dims + dims - 1;
    int64_t passed = mover->start - at - dim->inner, step = passed < 0 ? 0 : passed / dim->source_stride + 1;
    bool scatters = dims == 1 && visit == copy_run && !mover->batch->kernel->streams;
    for (; step < dim->count && at + step * dim->source_stride < mover->stop; step++) {
        /* The processor cannot foresee the jump to the next run's target. */
        for (int64_t line = 0; scatters && step + 1 < dim->count && line < least(region->width, AHEAD); line += 64)
            __builtin_prefetch(region->target + to + (step + 1) * dim->target_stride + line, 1);
        walk(mover, visit, region, dims - 1, at + step * dim->source_stride, to + step * dim->target_stride);
    }
}

static void walk_regions(Mover *mover, Visit *visit, const Read *read, bool copies) {
    for (const Region *region = read->regions; region < read->regions + read->region_count; region++)
        if ((region->target != NULL) == copies) walk(mover, visit, region, region->dim_count, region->offset, 0);
}

static void hash_run(Mover *mover, uint8_t *to, const uint8_t *from, size_t size) {
    (void)to;
    hash_add(&mover->hash, from, size);
}

static void copy_run(Mover *mover, uint8_t *to, const uint8_t *from, size_t size) {
    mover->batch->kernel->copy(to, from, size);
}

/* Hashes `size` bytes of a read, which lie `start` into it, and copies them unless they are in place. */
static void take(Mover *mover, const Read *read, const uint8_t *bytes, int64_t start, int64_t size, bool placed) {
    for (int64_t at = 0; at < size; at += STEP) {
        mover->bytes = bytes + at;
        mover->start = start + at;
        mover->stop = start + least(size, at + STEP);
        walk_regions(mover, hash_run, read, false);
        charge(mover, &mover->outcome.hashing);
        if (placed) continue;
        walk_regions(mover, copy_run, read, true);
        charge(mover, &mover->outcome.copying);
    }
}

/* How many bytes came: at least one, or else the file failed or ended. */
static int64_t read_file(Mover *mover, int file, uint8_t *into, int64_t size, int64_t offset) {
    ssize_t count;
    do count = pread(file, into, (size_t)size, offset);
    while (count < 0 && errno == EINTR);
    charge(mover, &mover->outcome.reading);
    return count;
}

static const Region *hashed_region(const Read *read) {
    for (int64_t number = 0; number < read->region_count; number++)
        if (!read->regions[number].target) return read->regions + number;
    return NULL;
}

/* Where a read of a file should go as it is, or NULL. */
static uint8_t *straight_target(const Batch *batch, const Read *read) {
    bool hashed = hashed_region(read);
    if (batch->memory || read->length < LEAST_STRAIGHT || read->region_count != 1 + hashed) return NULL;
    const Region *copy = read->regions + !read->regions->target;
    if (copy->width != read->length) return NULL;
    if (batch->access == DIRECT)
        return ((uintptr_t)copy->target | (uintptr_t)(read->offset | read->length)) % PAGE ? NULL : copy->target;
    return hashed && batch->kernel->streams ? NULL : copy->target;
}

/* The length of a read together with those that continue it, both in the file and in the target. */
static int64_t joined_length(const Batch *batch, const Read *read, const uint8_t *target) {
    int64_t length = read->length;
    for (const Read *next = read + 1; next < batch->reads + batch->read_count; next++) {
        if (next->file != read->file || next->offset != read->offset + length) break;
        if (length + next->length > DIRECT_STEP || straight_target(batch, next) != target + length) break;
        length += next->length;
    }
    return length;
}

static bool read_straight(Mover *mover, const Read *read, uint8_t *target) {
    bool direct = mover->batch->access == DIRECT, hashed = hashed_region(read);
    for (int64_t at = 0, count; at < read->length; at += count) {
        if (!mover->ahead) {
            int64_t size = (direct ? joined_length(mover->batch, read, target) : read->length) - at;
            if (hashed && !direct) size = least(size, STRAIGHT_STEP);
            mover->ahead = read_file(mover, read->file, target + at, size, read->offset + at);
            if (mover->ahead <= 0) return false;
        }
        count = least(mover->ahead, read->length - at);
        mover->ahead -= count;
        if (hashed) take(mover, read, target + at, at, count, true);
    }
    return true;
}

#ifdef __linux__
static void flush_runs(Mover *mover) {
    ssize_t count = process_vm_writev(getpid(), mover->from, mover->from_count, mover->to, mover->to_count, 0);
    mover->gather_failed |= count != (ssize_t)mover->gathered;
    mover->from_count = mover->to_count = mover->gathered = 0;
}

static void gather_run(Mover *mover, uint8_t *to, const uint8_t *from, size_t size) {
    struct iovec *last = mover->to + (mover->to_count ? mover->to_count - 1 : 0);
    if (mover->to_count && (uint8_t *)last->iov_base + last->iov_len == to)
        last->iov_len += size;
    else
        mover->to[mover->to_count++] = (struct iovec){to, size};
    mover->from[mover->from_count++] = (struct iovec){(void *)from, size};
    mover->gathered += size;
    if (mover->from_count == MOST_RUNS) flush_runs(mover);
}

/* For a read with gaps that nobody wants: maps the file and has the kernel copy the runs. We never touch the
 * mapping, so a file that is truncated meanwhile gives an error and not a SIGBUS. False if it did not work. */
static bool gather(Mover *mover, const Read *read) {
    const Region *region = read->regions;
    if (mover->batch->memory || mover->batch->access != MAPPED || mover->gather_failed) return false;
    if (read->region_count != 1 || !region->target || region->size == read->length) return false;
    if (region->width < LEAST_GATHERED) return false;
    int64_t skipped = read->offset % sysconf(_SC_PAGESIZE);
    size_t size = (size_t)(skipped + read->length);
    uint8_t *mapping = mmap(NULL, size, PROT_READ, MAP_SHARED, read->file, read->offset - skipped);
    if (mapping == MAP_FAILED) return false;
    mover->bytes = mapping + skipped;
    mover->start = 0;
    mover->stop = read->length;
    walk_regions(mover, gather_run, read, true);
    flush_runs(mover);
    munmap(mapping, size);
    /* Past the end of a file, its last page reads as zeros. */
    mover->gather_failed |= lseek(read->file, 0, SEEK_END) < read->offset + read->length;
    charge(mover, &mover->outcome.reading);
    return !mover->gather_failed;
}
#else
static bool gather(Mover *mover, const Read *read) { return (void)mover, (void)read, false; }
#endif

/* Fills scratch from the page that holds `offset`, on into the reads that follow without a gap. */
static bool fill_scratch(Mover *mover, const Read *read, int64_t offset) {
    const Batch *batch = mover->batch;
    int64_t first = offset - offset % PAGE, end = read->offset + read->length;
    for (const Read *next = read + 1; next < batch->reads + batch->read_count; next++) {
        if (end - first >= batch->scratch.size || next->file != read->file || next->offset != end) break;
        if (straight_target(batch, next)) break;
        end += next->length;
    }
    int64_t size = least(batch->scratch.size, (end - first + PAGE - 1) / PAGE * PAGE);
    mover->file = read->file;
    mover->held_from = first;
    mover->held = (Span){batch->scratch.bytes, read_file(mover, read->file, batch->scratch.bytes, size, first)};
    return mover->held.size > offset - first;
}

/* Makes `held` hold the source's byte at `offset`. */
static bool reach(Mover *mover, const Read *read, int64_t offset) {
    if (!mover->batch->memory) {
        bool held = mover->file == read->file && offset >= mover->held_from;
        return (held && offset - mover->held_from < mover->held.size) || fill_scratch(mover, read, offset);
    }
    while (offset - mover->held_from >= mover->held.size) {
        mover->held_from += mover->held.size;
        mover->held = *mover->next_buffer++;
    }
    return true;
}

static bool read_in_steps(Mover *mover, const Read *read) {
    for (int64_t at = 0, size; at < read->length; at += size) {
        if (!reach(mover, read, read->offset + at)) return false;
        int64_t skipped = read->offset + at - mover->held_from;
        size = least(read->length - at, mover->held.size - skipped);
        take(mover, read, mover->held.bytes + skipped, at, size, false);
    }
    return true;
}

Outcome move(const Batch *batch) {
    Mover mover = {.batch = batch, .next_buffer = batch->memory};
    mover.held_from = batch->read_count ? batch->reads->offset : 0;
    charge(&mover, NULL);
    for (int64_t *done = &mover.outcome.done; *done < batch->read_count; ++*done) {
        const Read *read = batch->reads + *done;
        const Region *hashed = hashed_region(read);
        uint8_t *target = straight_target(batch, read);
        if (hashed) hash_begin(&mover.hash, (uint64_t)hashed->size, batch->kernel->add_blocks);
        if (!(target ? read_straight(&mover, read, target) : gather(&mover, read) || read_in_steps(&mover, read)))
            break;
        if (hashed) hash_end(&mover.hash, batch->digests + *done * DIGEST_BYTES);
    }
    finish_copies();
    return mover.outcome;
}
