/* The digest and the norm of a tensor, in one pass. ../definition.py defines both. */
#include <float.h>
#include <math.h>

#include "blocks.h"
#include "prepare.h"

typedef sums block_function(const char *data, int count, int kind, double scale);

int32_t column_keys[BLOCK];
/* Each of those keys in a 64-bit lane: the even columns, then the odd ones. */
static int64_t lane_keys[2][BLOCK / 2] __attribute__((aligned(64)));

static sums plain_block(const char *data, int count, int kind, double scale) {
    return any_block(data, count, kind, scale);
}

#if defined(__x86_64__)
/* The dtypes that models are trained in, eight values at a time. */
AVX2 INLINE sums eight_at_once(const char *data, int count, int kind) {
    __m256i digest = _mm256_setzero_si256();
    __m256d squares[4] = {{0}};
    for (size_t at = 0; at < (size_t)count; at += 16) {
        __builtin_prefetch(data + at * BYTES[kind] + AHEAD, 0, 2);
        for (int half = 0; half < 2; half++) {
            size_t i = at + 8 * half;
            __m256i words;
            __m128 low, high;
            if (kind == F32) {
                words = _mm256_loadu_si256((const __m256i *)(data + 4 * i));
                low = _mm_loadu_ps((const float *)data + i);
                high = _mm_loadu_ps((const float *)data + i + 4);
            } else {
                __m128i packed = _mm_loadu_si128((const __m128i *)(data + 2 * i));
                words = _mm256_cvtepi16_epi32(packed);
                __m256 values = kind == F16 ? _mm256_cvtph_ps(packed)
                                            : _mm256_castsi256_ps(_mm256_slli_epi32(words, 16));
                low = _mm256_castps256_ps128(values);
                high = _mm256_extractf128_ps(values, 1);
            }
            __m256i even = _mm256_mul_epi32(words, *(const __m256i *)(lane_keys[0] + i / 2));
            __m256i odd = _mm256_mul_epi32(_mm256_srli_epi64(words, 32),
                                           *(const __m256i *)(lane_keys[1] + i / 2));
            digest = _mm256_add_epi64(digest, _mm256_add_epi64(even, odd));
            __m256d first = _mm256_cvtps_pd(low), second = _mm256_cvtps_pd(high);
            squares[2 * half] = _mm256_fmadd_pd(first, first, squares[2 * half]);
            squares[2 * half + 1] = _mm256_fmadd_pd(second, second, squares[2 * half + 1]);
        }
    }
    __m256d total = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    sums found = {0, (total[0] + total[1]) + (total[2] + total[3])};
    for (int lane = 0; lane < 4; lane++) found.digest += (uint64_t)digest[lane];
    return found;
}

AVX2 static sums avx2_block(const char *data, int count, int kind, double scale) {
    if (count % 16 == 0) {
        if (kind == F32) return eight_at_once(data, count, F32);
        if (kind == BF16) return eight_at_once(data, count, BF16);
        if (kind == F16) return eight_at_once(data, count, F16);
    }
    return any_block(data, count, kind, scale);
}

AVX512 INLINE sums sixteen_at_once(const char *data, int count, int kind) {
    __m512i digest = _mm512_setzero_si512();
    __m512d squares[4] = {{0}};
    for (size_t at = 0; at < (size_t)count; at += 32) {
        for (int half = 0; half < 2; half++) {
            size_t i = at + 16 * half;
            __m512i words;
            __m256 low, high;
            __builtin_prefetch(data + i * BYTES[kind] + AHEAD, 0, 2);
            if (kind == F32) {
                words = _mm512_loadu_si512(data + 4 * i);
                low = _mm256_loadu_ps((const float *)data + i);
                high = _mm256_loadu_ps((const float *)data + i + 8);
            } else {
                __m256i packed = _mm256_loadu_si256((const __m256i *)(data + 2 * i));
                words = _mm512_cvtepi16_epi32(packed);
                __m512 values = kind == F16 ? _mm512_cvtph_ps(packed)
                                            : _mm512_castsi512_ps(_mm512_slli_epi32(words, 16));
                low = _mm512_castps512_ps256(values);
                high = _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(values), 1));
            }
            __m512i even = _mm512_mul_epi32(words, _mm512_load_si512(lane_keys[0] + i / 2));
            __m512i odd = _mm512_mul_epi32(_mm512_srli_epi64(words, 32),
                                           _mm512_load_si512(lane_keys[1] + i / 2));
            digest = _mm512_add_epi64(digest, _mm512_add_epi64(even, odd));
            __m512d first = _mm512_cvtps_pd(low), second = _mm512_cvtps_pd(high);
            squares[2 * half] = _mm512_fmadd_pd(first, first, squares[2 * half]);
            squares[2 * half + 1] = _mm512_fmadd_pd(second, second, squares[2 * half + 1]);
        }
    }
    sums found = {0, _mm512_reduce_add_pd((squares[0] + squares[1]) + (squares[2] + squares[3]))};
    for (int lane = 0; lane < 8; lane++) found.digest += (uint64_t)digest[lane];
    return found;
}

AVX512 static sums avx512_block(const char *data, int count, int kind, double scale) {
    if (count % 32 == 0) {
        if (kind == F32) return sixteen_at_once(data, count, F32);
        if (kind == BF16) return sixteen_at_once(data, count, BF16);
        if (kind == F16) return sixteen_at_once(data, count, F16);
    }
    return avx2_block(data, count, kind, scale);
}
#endif

static block_function *sum_block;

void prepare_checksums(enum extension widest) {
    for (int column = 0; column < BLOCK; column++) {
        column_keys[column] = (int32_t)(block_key(column - BLOCK) >> 32) | 1;
        lane_keys[column % 2][column / 2] = column_keys[column];
    }
    sum_block = WIDEST(widest, block);
}

static sums sum_tensor(const tensor *t, double scale) {
    const int per_block = BYTES[t->kind] == 8 ? BLOCK / 2 : BLOCK;
    char gathered[4 * BLOCK] __attribute__((aligned(64)));
    sums total = {0, 0};
    cursor c;
    begin(&c, t);
    for (int64_t block = 0, left = t->count; left > 0; block++, left -= per_block) {
        int length = left < per_block ? (int)left : per_block;
        sums found = sum_block(next_values(&c, t, gathered, length), length, t->kind, scale);
        total.digest += found.digest * block_key(block);
        total.squares += found.squares;
    }
    return total;
}

#define NEXT 8 /* tensors: small ones lie apart, and each would otherwise wait for memory */

EXPORT void tracker_measure_2(const int64_t *table, const uint64_t *addresses, int64_t tensors,
                              const int64_t *positions, uint64_t *digests, double *norms) {
    for (int64_t t = 0; t < tensors; t++) {
        if (t + NEXT < tensors) __builtin_prefetch((const char *)(uintptr_t)addresses[t + NEXT]);
        tensor own = next_tensor(&table, addresses[t]);
        double scale = 1;
        sums found = sum_tensor(&own, scale);
        if (own.kind == F64 && (found.squares > DBL_MAX || found.squares < 1e-280)) {
            scale = found.squares > 1 ? 0x1p-600 : 0x1p600;
            found = sum_tensor(&own, scale);
        }
        double root = sqrt(found.squares), norm = root / scale;
        digests[positions[t]] = found.digest;
        norms[positions[t]] = root <= DBL_MAX && norm > DBL_MAX ? DBL_MAX : norm;
    }
}
