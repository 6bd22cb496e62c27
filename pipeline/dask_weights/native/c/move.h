/* Reads byte ranges, and hashes and scatters them while they are in the core's cache. Nothing here is Python.
 *
 * `native/__init__.py` describes the tables that a batch is made from. */
#ifndef DASK_WEIGHTS_MOVE_H
#define DASK_WEIGHTS_MOVE_H

#include "kernels.h"

enum { PAGE = 4096, MOST_DIMS = 64, READ_FIELDS = 4, REGION_FIELDS = 4, DIM_FIELDS = 3, HASH = -1 };

typedef enum { BUFFERED, MAPPED, DIRECT } Access;

typedef struct {
    uint8_t *bytes;
    int64_t size;
} Span;

typedef struct {
    int64_t count, source_stride, target_stride;
    int64_t inner; /* the source bytes that one step spans */
} Dim;

typedef struct {
    uint8_t *target; /* NULL for the hash */
    int64_t offset, width, size;
    Dim *dims; /* the innermost first */
    int dim_count;
} Region;

typedef struct {
    int file; /* a descriptor */
    int64_t offset, length;
    Region *regions;
    int64_t region_count;
} Read;

typedef struct {
    const Read *reads;
    int64_t read_count;
    const Span *memory; /* the source, if it is not files: from the first read's offset on */
    Span scratch;       /* whole pages */
    uint8_t *digests;
    Access access;
    const Kernel *kernel;
} Batch;

typedef struct {
    int64_t done; /* reads before the first that failed */
    double reading, hashing, copying;
} Outcome;

/* Fills `region` and its `dims` from a row of the table. Returns what is wrong with the row, or NULL. */
const char *parse_region(Region *region, const int64_t *row, int dim_count, int64_t length, const Span *target);

Outcome move(const Batch *batch);

#endif
