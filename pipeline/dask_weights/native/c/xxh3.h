/* XXH3-128 with seed 0 and the default secret, of bytes that arrive in parts of any size. */
#ifndef DASK_WEIGHTS_XXH3_H
#define DASK_WEIGHTS_XXH3_H

#include <stddef.h>
#include <stdint.h>

enum { STRIPE = 64, BLOCK = 16 * STRIPE, SECRET_BYTES = 192, DIGEST_BYTES = 16 };

#define PRIME32_1 0x9E3779B1U

extern const uint8_t SECRET[SECRET_BYTES];

/* Adds whole blocks to the accumulators. */
typedef void AddBlocks(uint64_t accumulators[8], const uint8_t *data, size_t count);

/* The length is known from the start, so the last block, which is treated differently, needs no look-ahead. */
typedef struct {
    uint64_t accumulators[8];
    uint64_t length;
    uint64_t blocks; /* still to add before the last one */
    size_t held;
    uint8_t buffer[STRIPE + BLOCK]; /* the stripe before an unfinished block, then that block */
    AddBlocks *add_blocks;
} Hash;

AddBlocks add_blocks_portable;

void hash_begin(Hash *hash, uint64_t length, AddBlocks *add_blocks);
/* The sizes must add up to the length. */
void hash_add(Hash *hash, const uint8_t *data, size_t size);
/* In the canonical, big-endian form. */
void hash_end(Hash *hash, uint8_t digest[DIGEST_BYTES]);

#endif
