/* Folds a tensor into signed sums. ../../projections/definition.py defines them. */
#include "blocks.h"
#include "prepare.h"

typedef double projection_function(const char *data, int count, int kind, uint32_t key, double *into);

#define PROJECT_BLOCK(word_type, BITS)                                                   \
    for (int i = 0; i < count; i++) {                                                    \
        word_type x = ((const word_type *)data)[i];                                      \
        into[i] += from_bits((BITS) ^ (key * (uint32_t)column_keys[i] & 0x80000000u));   \
    }

/* Returns the sum of the squares. */
INLINE double any_projection(const char *restrict data, int count, int kind, uint32_t key,
                             double *restrict into) {
    switch (kind) {
    case F32: PROJECT_BLOCK(uint32_t, x); break;
    case BF16: PROJECT_BLOCK(uint16_t, (uint32_t)x << 16); break;
    case F16: PROJECT_BLOCK(uint16_t, half_bits(x)); break;
    case F64:
        for (int i = 0; i < count; i++)
            into[i] += ((const double *)data)[i] * (key * (uint32_t)column_keys[i] >> 31 ? -1 : 1);
    }
    /* A digest's block has half as many values of eight bytes. */
    int first = kind == F64 ? count / 2 : 0;
    double squares = first ? any_block(data, first, F64, 1).squares : 0;
    return squares + any_block(data + first * BYTES[kind], count - first, kind, 1).squares;
}

static double plain_projection(const char *data, int count, int kind, uint32_t key, double *into) {
    return any_projection(data, count, kind, key, into);
}

#if defined(__x86_64__)
AVX2 static double avx2_projection(const char *data, int count, int kind, uint32_t key,
                                   double *into) {
    if (count % 8 || kind == F64) return any_projection(data, count, kind, key, into);
    __m256d squares[2] = {{0}};
    for (int64_t i = 0; i < count; i += 8) {
        __builtin_prefetch(data + i * BYTES[kind] + AHEAD, 0, 2);
        __m256i signs = _mm256_mullo_epi32(_mm256_set1_epi32(key), *(__m256i *)(column_keys + i));
        __m256 values = _mm256_xor_ps(load_eight(data + i * BYTES[kind], kind),
                                      (__m256)(signs & _mm256_set1_epi32(INT32_MIN)));
        __m256d low = _mm256_cvtps_pd(_mm256_castps256_ps128(values));
        __m256d high = _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1));
        _mm256_storeu_pd(into + i, _mm256_loadu_pd(into + i) + low);
        _mm256_storeu_pd(into + i + 4, _mm256_loadu_pd(into + i + 4) + high);
        squares[0] += low * low, squares[1] += high * high;
    }
    __m256d total = squares[0] + squares[1];
    return (total[0] + total[1]) + (total[2] + total[3]);
}

AVX512 static double avx512_projection(const char *data, int count, int kind, uint32_t key,
                                       double *into) {
    if (count % 16 || kind == F64) return avx2_projection(data, count, kind, key, into);
    __m512d squares[2] = {{0}};
    for (int64_t i = 0; i < count; i += 16) {
        __builtin_prefetch(data + i * BYTES[kind] + AHEAD, 0, 2);
        __m512i signs = _mm512_mullo_epi32(_mm512_set1_epi32(key), *(__m512i *)(column_keys + i));
        __m512i values = (__m512i)load_sixteen(data + i * BYTES[kind], kind) ^
                         (signs & _mm512_set1_epi32(INT32_MIN));
        __m512d low = _mm512_cvtps_pd((__m256)_mm512_castsi512_si256(values));
        __m512d high = _mm512_cvtps_pd((__m256)_mm512_extracti64x4_epi64(values, 1));
        _mm512_storeu_pd(into + i, _mm512_loadu_pd(into + i) + low);
        _mm512_storeu_pd(into + i + 8, _mm512_loadu_pd(into + i + 8) + high);
        squares[0] += low * low, squares[1] += high * high;
    }
    return _mm512_reduce_add_pd(squares[0] + squares[1]);
}
#endif

static projection_function *project_block;

void prepare_projections(enum extension widest) { project_block = WIDEST(widest, projection); }

/* `totals` has `width` sums, and then the squares. Below BLOCK, the sums are the values. */
static void project_tensor(const tensor *t, int64_t block, int sign, double *totals, int width) {
    char gathered[8 * BLOCK] __attribute__((aligned(64)));
    double turned[2 * BLOCK]; /* a block goes in at an offset; the halves are added last */
    memset(turned, 0, 2 * width * sizeof *turned);
    cursor c;
    begin(&c, t);
    for (int64_t left = t->count; left > 0; block++, left -= BLOCK) {
        int length = left < BLOCK ? (int)left : BLOCK;
        const char *values = next_values(&c, t, gathered, length);
        uint64_t key = width < BLOCK ? 0 : block_key(block);
        double *into = turned + (key >> 32) % BLOCK;
        double squares = project_block(values, length, t->kind, (uint32_t)key, into);
        if (sign > 0) totals[width] += squares;
    }
    for (int i = 0; i < width; i++) totals[i] += sign * (turned[i] + turned[width + i]);
}

EXPORT void tracker_project_2(const int64_t *table, const uint64_t *addresses, int64_t tensors,
                              const int64_t *positions, int64_t seed, int64_t sign, double *totals,
                              int64_t width) {
    for (int64_t t = 0; t < tensors; t++) {
        tensor own = next_tensor(&table, addresses[t]);
        if (width == BLOCK || own.count <= width)
            project_tensor(&own, seed << 32, (int)sign, totals + positions[t] * (width + 1), (int)width);
    }
}
