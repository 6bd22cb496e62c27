/* Written from the xxHash specification, version 0.2.0. */
#include "xxh3.h"

#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Words are loaded as little-endian."
#endif

#define PRIME32_2 0x85EBCA77U
#define PRIME32_3 0xC2B2AE3DU
#define PRIME64_1 0x9E3779B185EBCA87ULL
#define PRIME64_2 0xC2B2AE3D27D4EB4FULL
#define PRIME64_3 0x165667B19E3779F9ULL
#define PRIME64_4 0x85EBCA77C2B2AE63ULL
#define PRIME64_5 0x27D4EB2F165667C5ULL
#define PRIME_MX1 0x165667919E3779F9ULL
#define PRIME_MX2 0x9FB21C651E98DF25ULL

const uint8_t SECRET[SECRET_BYTES] = {
    0xb8, 0xfe, 0x6c, 0x39, 0x23, 0xa4, 0x4b, 0xbe, 0x7c, 0x01, 0x81, 0x2c, 0xf7, 0x21, 0xad, 0x1c,
    0xde, 0xd4, 0x6d, 0xe9, 0x83, 0x90, 0x97, 0xdb, 0x72, 0x40, 0xa4, 0xa4, 0xb7, 0xb3, 0x67, 0x1f,
    0xcb, 0x79, 0xe6, 0x4e, 0xcc, 0xc0, 0xe5, 0x78, 0x82, 0x5a, 0xd0, 0x7d, 0xcc, 0xff, 0x72, 0x21,
    0xb8, 0x08, 0x46, 0x74, 0xf7, 0x43, 0x24, 0x8e, 0xe0, 0x35, 0x90, 0xe6, 0x81, 0x3a, 0x26, 0x4c,
    0x3c, 0x28, 0x52, 0xbb, 0x91, 0xc3, 0x00, 0xcb, 0x88, 0xd0, 0x65, 0x8b, 0x1b, 0x53, 0x2e, 0xa3,
    0x71, 0x64, 0x48, 0x97, 0xa2, 0x0d, 0xf9, 0x4e, 0x38, 0x19, 0xef, 0x46, 0xa9, 0xde, 0xac, 0xd8,
    0xa8, 0xfa, 0x76, 0x3f, 0xe3, 0x9c, 0x34, 0x3f, 0xf9, 0xdc, 0xbb, 0xc7, 0xc7, 0x0b, 0x4f, 0x1d,
    0x8a, 0x51, 0xe0, 0x4b, 0xcd, 0xb4, 0x59, 0x31, 0xc8, 0x9f, 0x7e, 0xc9, 0xd9, 0x78, 0x73, 0x64,
    0xea, 0xc5, 0xac, 0x83, 0x34, 0xd3, 0xeb, 0xc3, 0xc5, 0x81, 0xa0, 0xff, 0xfa, 0x13, 0x63, 0xeb,
    0x17, 0x0d, 0xdd, 0x51, 0xb7, 0xf0, 0xda, 0x49, 0xd3, 0x16, 0x55, 0x26, 0x29, 0xd4, 0x68, 0x9e,
    0x2b, 0x16, 0xbe, 0x58, 0x7d, 0x47, 0xa1, 0xfc, 0x8f, 0xf8, 0xb8, 0xd1, 0x7a, 0xd0, 0x31, 0xce,
    0x45, 0xcb, 0x3a, 0x8f, 0x95, 0x16, 0x04, 0x28, 0xaf, 0xd7, 0xfb, 0xca, 0xbb, 0x4b, 0x40, 0x7e,
};

typedef struct {
    uint64_t low, high;
} Pair;

static uint64_t word(const uint8_t *at) {
    uint64_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static uint32_t half_word(const uint8_t *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

/* The two words of the secret from `at`, combined. */
static uint64_t key(size_t at) { return word(SECRET + at) ^ word(SECRET + at + 8); }

static Pair product(uint64_t a, uint64_t b) {
    __uint128_t whole = (__uint128_t)a * b;
    return (Pair){(uint64_t)whole, (uint64_t)(whole >> 64)};
}

/* Two words, each combined with its word of the secret, multiplied and folded. */
static uint64_t mix(const uint8_t *data, size_t secret) {
    Pair whole = product(word(data) ^ word(SECRET + secret), word(data + 8) ^ word(SECRET + secret + 8));
    return whole.low ^ whole.high;
}

static uint64_t avalanche(uint64_t x) {
    x = (x ^ x >> 37) * PRIME_MX1;
    return x ^ x >> 32;
}

static uint64_t avalanche_xxh64(uint64_t x) {
    x = (x ^ x >> 33) * PRIME64_2;
    x = (x ^ x >> 29) * PRIME64_3;
    return x ^ x >> 32;
}

static Pair of_1_to_3(const uint8_t *data, size_t length) {
    uint32_t bytes = data[length - 1] | (uint32_t)length << 8 | (uint32_t)data[0] << 16 |
                     (uint32_t)data[length / 2] << 24;
    uint32_t swapped = __builtin_bswap32(bytes), rotated = swapped << 13 | swapped >> 19;
    return (Pair){avalanche_xxh64(half_word(SECRET) ^ half_word(SECRET + 4) ^ bytes),
                  avalanche_xxh64(half_word(SECRET + 8) ^ half_word(SECRET + 12) ^ rotated)};
}

static Pair of_4_to_8(const uint8_t *data, size_t length) {
    uint64_t ends = half_word(data) | (uint64_t)half_word(data + length - 4) << 32;
    Pair x = product(key(16) ^ ends, PRIME64_1 + 4 * length);
    x.high += x.low << 1;
    x.low ^= x.high >> 3;
    x.low = (x.low ^ x.low >> 35) * PRIME_MX2;
    return (Pair){x.low ^ x.low >> 28, avalanche(x.high)};
}

static Pair of_9_to_16(const uint8_t *data, size_t length) {
    uint64_t last = word(data + length - 8), keyed = key(48) ^ last;
    Pair x = product(key(32) ^ word(data) ^ last, PRIME64_1);
    x.low += (uint64_t)(length - 1) << 54;
    x.high += keyed + (uint64_t)(uint32_t)keyed * (PRIME32_2 - 1);
    Pair y = product(x.low ^ __builtin_bswap64(x.high), PRIME64_2);
    return (Pair){avalanche(y.low), avalanche(y.high + x.high * PRIME64_2)};
}

static Pair mix_two(Pair sum, const uint8_t *first, const uint8_t *second, size_t secret) {
    return (Pair){(sum.low + mix(first, secret)) ^ (word(second) + word(second + 8)),
                  (sum.high + mix(second, secret + 16)) ^ (word(first) + word(first + 8))};
}

static Pair of_17_to_240(const uint8_t *data, size_t length) {
    const uint8_t *end = data + length;
    Pair sum = {length * PRIME64_1, 0};
    if (length <= 128) {
        for (size_t round = (length + 31) / 32; round-- > 0;)
            sum = mix_two(sum, data + 16 * round, end - 16 * round - 16, 32 * round);
    } else {
        for (size_t at = 0; at < 128; at += 32) sum = mix_two(sum, data + at, data + at + 16, at);
        sum = (Pair){avalanche(sum.low), avalanche(sum.high)};
        for (size_t at = 128; at + 32 <= length; at += 32)
            sum = mix_two(sum, data + at, data + at + 16, at - 125);
        sum = mix_two(sum, end - 16, end - 32, 103);
    }
    return (Pair){avalanche(sum.low + sum.high),
                  0 - avalanche(sum.low * PRIME64_1 + sum.high * PRIME64_4 + length * PRIME64_2)};
}

static void add_stripe(uint64_t *restrict sums, const uint8_t *restrict stripe, size_t secret) {
    for (size_t lane = 0; lane < 8; lane++) {
        uint64_t keyed = word(stripe + 8 * lane) ^ word(SECRET + secret + 8 * lane);
        sums[lane] += word(stripe + 8 * (lane ^ 1)) + (keyed & UINT32_MAX) * (keyed >> 32);
    }
}

void add_blocks_portable(uint64_t accumulators[8], const uint8_t *data, size_t count) {
    uint64_t sums[8];
    memcpy(sums, accumulators, sizeof sums);
    for (; count; count--, data += BLOCK) {
        for (size_t stripe = 0; stripe < BLOCK / STRIPE; stripe++)
            add_stripe(sums, data + stripe * STRIPE, 8 * stripe);
        for (size_t lane = 0; lane < 8; lane++) {
            uint64_t scrambler = word(SECRET + SECRET_BYTES - STRIPE + 8 * lane);
            sums[lane] = (sums[lane] ^ sums[lane] >> 47 ^ scrambler) * PRIME32_1;
        }
    }
    memcpy(accumulators, sums, sizeof sums);
}

static uint64_t merge(const uint64_t sums[8], uint64_t result, size_t secret) {
    for (size_t at = 0; at < STRIPE; at += 16) result += mix((const uint8_t *)sums + at, secret + at);
    return avalanche(result);
}

static Pair of_more(Hash *hash) {
    const uint8_t *block = hash->buffer + STRIPE;
    for (size_t stripe = 0; stripe < (hash->held - 1) / STRIPE; stripe++)
        add_stripe(hash->accumulators, block + stripe * STRIPE, 8 * stripe);
    add_stripe(hash->accumulators, block + hash->held - STRIPE, SECRET_BYTES - 71);
    return (Pair){merge(hash->accumulators, hash->length * PRIME64_1, 11),
                  merge(hash->accumulators, ~(hash->length * PRIME64_2), SECRET_BYTES - 75)};
}

void hash_begin(Hash *hash, uint64_t length, AddBlocks *add_blocks) {
    static const uint64_t first[8] = {PRIME32_3, PRIME64_1, PRIME64_2, PRIME64_3,
                                      PRIME64_4, PRIME32_2, PRIME64_5, PRIME32_1};
    memcpy(hash->accumulators, first, sizeof first);
    hash->length = length;
    hash->blocks = length ? (length - 1) / BLOCK : 0;
    hash->held = 0;
    hash->add_blocks = add_blocks;
}

static void take_blocks(Hash *hash, const uint8_t *data, size_t count) {
    hash->add_blocks(hash->accumulators, data, count);
    hash->blocks -= count;
    if (!hash->blocks) memcpy(hash->buffer, data + count * BLOCK - STRIPE, STRIPE);
}

void hash_add(Hash *hash, const uint8_t *data, size_t size) {
    while (size && hash->held < BLOCK) {
        size_t count = size / BLOCK < hash->blocks ? size / BLOCK : hash->blocks, taken = count * BLOCK;
        if (count && !hash->held) {
            take_blocks(hash, data, count);
        } else {
            taken = size < BLOCK - hash->held ? size : BLOCK - hash->held;
            memcpy(hash->buffer + STRIPE + hash->held, data, taken);
            hash->held += taken;
            if (hash->held == BLOCK && hash->blocks) {
                take_blocks(hash, hash->buffer + STRIPE, 1);
                hash->held = 0;
            }
        }
        data += taken;
        size -= taken;
    }
}

void hash_end(Hash *hash, uint8_t digest[DIGEST_BYTES]) {
    const uint8_t *data = hash->buffer + STRIPE;
    uint64_t length = hash->length;
    Pair result = length > 240  ? of_more(hash)
                  : length > 16 ? of_17_to_240(data, length)
                  : length > 8  ? of_9_to_16(data, length)
                  : length > 3  ? of_4_to_8(data, length)
                  : length      ? of_1_to_3(data, length)
                                : (Pair){avalanche_xxh64(key(64)), avalanche_xxh64(key(80))};
    uint64_t canonical[2] = {__builtin_bswap64(result.high), __builtin_bswap64(result.low)};
    memcpy(digest, canonical, DIGEST_BYTES);
}
