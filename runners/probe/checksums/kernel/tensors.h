/* How each part of the kernel reads tensors in host memory: their table, dtypes and strides.
 *
 * The kernel uses nothing of Python or torch, so one build serves every interpreter, through ctypes.
 * Each function that takes tensors takes a table, their addresses, and their number. Where it also
 * takes positions, those say where in the results each tensor's belong.
 */
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define AVX512 __attribute__((target("avx2,fma,f16c,avx512f")))
#endif

#define LANES 16
#define MAX_DIMENSIONS 64
#define AHEAD 18432 /* bytes, into the second-level cache: far enough to keep memory busy */
#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))
#define SHARED __attribute__((visibility("hidden"))) /* between the parts */

enum extension { PLAIN, WITH_AVX2, WITH_AVX512 };

/* In the order of c_kernel.py's KINDS. */
enum kind { F32, BF16, F16, F64, I8, U8, I16, I32, I64 };
static const int BYTES[] = {4, 2, 2, 8, 1, 1, 2, 4, 8};

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Without branches, so that it vectorises, and without subnormal floats, which may be flushed. */
INLINE float half_magnitude(uint16_t half) {
    uint32_t bits = half & 0x7FFFu, small = -(uint32_t)(bits < 0x400u);
    uint32_t special = -(uint32_t)(bits >= 0x7C00u) & 0x7F800000u;
    float normal = from_bits(((bits << 13) + 0x38000000u + (small & 0x800000u)) | special);
    return normal - from_bits(small & 0x38800000u);
}

INLINE uint32_t half_bits(uint16_t half) {
    float magnitude = half_magnitude(half);
    uint32_t bits;
    memcpy(&bits, &magnitude, sizeof bits);
    return bits | (uint32_t)(half & 0x8000u) << 16;
}

#if defined(__x86_64__)
AVX2 INLINE __m256 load_eight(const char *data, int kind) {
    if (kind == F32) return _mm256_loadu_ps((const float *)data);
    __m128i packed = _mm_loadu_si128((const __m128i *)data);
    if (kind == F16) return _mm256_cvtph_ps(packed);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(packed), 16));
}

AVX512 INLINE __m512 load_sixteen(const char *data, int kind) {
    if (kind == F32) return _mm512_loadu_ps(data);
    __m256i packed = _mm256_loadu_si256((const __m256i *)data);
    if (kind == F16) return _mm512_cvtph_ps(packed);
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(packed), 16));
}
#endif

/* A position in a tensor that is not contiguous. Dimension 0 is the innermost. */
typedef struct {
    const char *at;
    int dimensions;
    int64_t size[MAX_DIMENSIONS], stride[MAX_DIMENSIONS], index[MAX_DIMENSIONS];
} cursor;

/* `layout` holds the number of dimensions, the sizes and the strides, as torch gives them. */
static inline void start(cursor *c, const int64_t *layout, int bytes) {
    const int64_t *sizes = layout + 1, *strides = sizes + layout[0];
    int last = 0;
    c->size[0] = 1, c->stride[0] = bytes, c->index[0] = 0;
    for (int64_t d = layout[0] - 1; d >= 0; d--) {
        if (sizes[d] == 1) continue;
        if (strides[d] * bytes == c->size[last] * c->stride[last]) {
            c->size[last] *= sizes[d];
            continue;
        }
        if (c->size[last] > 1) last++;
        c->size[last] = sizes[d], c->stride[last] = strides[d] * bytes, c->index[last] = 0;
    }
    c->dimensions = last + 1;
}

INLINE void gather(cursor *restrict c, char *restrict into, int64_t count, int bytes) {
    const int64_t size = c->size[0], stride = c->stride[0];
    while (count) {
        int64_t first = c->index[0], run = size - first < count ? size - first : count;
        const char *from = c->at + first * stride;
        _Pragma("GCC unroll 4")
        for (int64_t i = 0; i < run; i++) memcpy(into + i * bytes, from + i * stride, bytes);
        into += run * bytes, count -= run;
        c->index[0] = first + run < size ? first + run : 0;
        if (c->index[0]) return;
        for (int d = 1; d < c->dimensions; d++) {
            c->at += c->stride[d];
            if (++c->index[d] < c->size[d]) break;
            c->at -= c->size[d] * c->stride[d];
            c->index[d] = 0;
        }
    }
}

/* A constant width makes each copy one instruction. */
INLINE const char *gather_block(cursor *c, char *into, int count, int bytes) {
    switch (bytes) {
    case 1: gather(c, into, count, 1); break;
    case 2: gather(c, into, count, 2); break;
    case 4: gather(c, into, count, 4); break;
    default: gather(c, into, count, 8);
    }
    return into;
}

/* `columns` is the width of the matrix that a sketch reads it as. */
typedef struct { const char *data; int kind; int64_t count, columns; const int64_t *layout; } tensor;

/* Per tensor, a table holds a kind, a number of elements, its columns and a layout. That has no
 * dimensions if the tensor is contiguous. */
INLINE tensor next_tensor(const int64_t **table, uint64_t address) {
    const int64_t *row = *table;
    *table += 4 + 2 * row[3];
    return (tensor){(const char *)(uintptr_t)address, (int)row[0], row[1], row[2],
                    row[3] ? row + 3 : NULL};
}

INLINE void begin(cursor *c, const tensor *t) {
    c->at = t->data;
    if (t->layout) start(c, t->layout, BYTES[t->kind]);
}

/* Its next values in logical order: where they lie, or else gathered. */
INLINE const char *next_values(cursor *c, const tensor *t, char *gathered, int count) {
    if (t->layout) return gather_block(c, gathered, count, BYTES[t->kind]);
    c->at += count * BYTES[t->kind];
    return c->at - count * BYTES[t->kind];
}
