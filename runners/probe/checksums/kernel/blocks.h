/* The keys and sums of a block of values, which checksums and projections share. */
#pragma once
#include "tensors.h"

#define BLOCK 1024

typedef struct { uint64_t digest; double squares; } sums;

SHARED extern int32_t column_keys[BLOCK] __attribute__((aligned(64)));

INLINE uint64_t block_key(int64_t block) {
    uint64_t key = (uint64_t)(block + 1) * 0x9E3779B97F4A7C15u;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9u;
    key = (key ^ key >> 27) * 0x94D049BB133111EBu;
    return (key ^ key >> 31) | 1;
}

/* Separate lanes let the compiler vectorise a floating sum without changing its order. */
#define SUM_BLOCK(word_type, words, value_type, VALUE)                                   \
    do {                                                                                 \
        const word_type *word = (const word_type *)data;                                 \
        const value_type *values = (const value_type *)data;                             \
        for (int i = 0; i < (words); i++)                                                \
            found.digest += (uint64_t)((int64_t)word[i] * column_keys[i]);               \
        int at = 0;                                                                      \
        for (; at + LANES <= count; at += LANES)                                         \
            _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) {           \
                value_type x = values[at + lane];                                        \
                double value = (VALUE);                                                  \
                lanes[lane] += value * value;                                            \
            }                                                                            \
        for (; at < count; at++) {                                                       \
            value_type x = values[at];                                                   \
            double value = (VALUE);                                                      \
            found.squares += value * value;                                              \
        }                                                                                \
    } while (0)

INLINE sums any_block(const char *data, int count, int kind, double scale) {
    sums found = {0, 0};
    double lanes[LANES] = {0};
    switch (kind) {
    case F32: SUM_BLOCK(int32_t, count, float, x); break;
    case BF16: SUM_BLOCK(int16_t, count, uint16_t, from_bits((uint32_t)x << 16)); break;
    case F16: SUM_BLOCK(int16_t, count, uint16_t, half_magnitude(x)); break;
    case F64: SUM_BLOCK(int32_t, 2 * count, double, x * scale); break;
    case I8: SUM_BLOCK(int8_t, count, int8_t, x); break;
    case U8: SUM_BLOCK(int8_t, count, uint8_t, x); break;
    case I16: SUM_BLOCK(int16_t, count, int16_t, x); break;
    case I32: SUM_BLOCK(int32_t, count, int32_t, x); break;
    case I64: SUM_BLOCK(int32_t, 2 * count, int64_t, x); break;
    }
    for (int lane = 0; lane < LANES; lane++) found.squares += lanes[lane];
    return found;
}
