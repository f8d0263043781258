/* Digests and norms of tensors in host memory, in one pass. definition.py defines both.
 * Also their projections, which ../projections/definition.py defines.
 *
 * It uses nothing of Python or torch, so one build serves every interpreter, through ctypes.
 */
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define BLOCK 1024
#define LANES 16
#define MAX_DIMENSIONS 64
#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))

/* In the order of c_kernel.py's KINDS. */
enum kind { F32, BF16, F16, F64, I8, U8, I16, I32, I64 };
static const int BYTES[] = {4, 2, 2, 8, 1, 1, 2, 4, 8};

typedef struct { uint64_t digest; double squares; } sums;
typedef sums block_function(const char *data, int count, int kind, double scale);
typedef void projection_function(const char *data, int count, int kind, uint32_t key, double *into);

/* The second table holds each key in a 64-bit lane: the even columns, then the odd ones. */
static int32_t column_keys[BLOCK] __attribute__((aligned(64)));
static int64_t lane_keys[2][BLOCK / 2] __attribute__((aligned(64)));

static uint64_t block_key(int64_t block) {
    uint64_t key = (uint64_t)(block + 1) * 0x9E3779B97F4A7C15u;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9u;
    key = (key ^ key >> 27) * 0x94D049BB133111EBu;
    return (key ^ key >> 31) | 1;
}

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

#define PROJECT_BLOCK(word_type, BITS)                                                   \
    for (int i = 0; i < count; i++) {                                                    \
        word_type x = ((const word_type *)data)[i];                                      \
        into[i] += from_bits((BITS) ^ (key * (uint32_t)column_keys[i] & 0x80000000u));   \
    }

INLINE uint32_t half_bits(uint16_t half) {
    float magnitude = half_magnitude(half);
    uint32_t bits;
    memcpy(&bits, &magnitude, sizeof bits);
    return bits | (uint32_t)(half & 0x8000u) << 16;
}

INLINE void any_projection(const char *restrict data, int count, int kind, uint32_t key,
                           double *restrict into) {
    switch (kind) {
    case F32: PROJECT_BLOCK(uint32_t, x); break;
    case BF16: PROJECT_BLOCK(uint16_t, (uint32_t)x << 16); break;
    case F16: PROJECT_BLOCK(uint16_t, half_bits(x)); break;
    case F64:
        for (int i = 0; i < count; i++)
            into[i] += ((const double *)data)[i] * (key * (uint32_t)column_keys[i] >> 31 ? -1 : 1);
    }
}

static void plain_projection(const char *data, int count, int kind, uint32_t key, double *into) {
    any_projection(data, count, kind, key, into);
}

static sums plain_block(const char *data, int count, int kind, double scale) {
    return any_block(data, count, kind, scale);
}

#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define AVX512 __attribute__((target("avx2,fma,f16c,avx512f")))
#define AHEAD 18432 /* bytes, into the second-level cache: far enough to keep memory busy */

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

AVX2 static void avx2_projection(const char *data, int count, int kind, uint32_t key, double *into) {
    any_projection(data, count, kind, key, into);
}
#endif

static block_function *sum_block = plain_block;
static projection_function *project_block = plain_projection;

/* A position in a tensor that is not contiguous. Dimension 0 is the innermost. */
typedef struct {
    const char *at;
    int dimensions;
    int64_t size[MAX_DIMENSIONS], stride[MAX_DIMENSIONS], index[MAX_DIMENSIONS];
} cursor;

/* `layout` holds the number of dimensions, the sizes and the strides, as torch gives them. */
static void start(cursor *c, const int64_t *layout, int bytes) {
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

static sums sum_tensor(const char *data, int64_t count, int kind, const int64_t *layout,
                       double scale) {
    const int bytes = BYTES[kind], per_block = bytes == 8 ? BLOCK / 2 : BLOCK;
    char gathered[4 * BLOCK] __attribute__((aligned(64)));
    sums total = {0, 0};
    cursor c;
    c.at = data;
    if (layout) start(&c, layout, bytes);
    for (int64_t block = 0, done = 0; done < count; block++, done += per_block) {
        int length = count - done < per_block ? (int)(count - done) : per_block;
        const char *values = layout ? gather_block(&c, gathered, length, bytes) : data + done * bytes;
        sums found = sum_block(values, length, kind, scale);
        total.digest += found.digest * block_key(block);
        total.squares += found.squares;
    }
    return total;
}

/* `totals` has BLOCK sums, and then the squares. */
static void project_tensor(const char *data, int64_t count, int kind, const int64_t *layout,
                           int64_t block, int sign, double *totals) {
    const int bytes = BYTES[kind];
    char gathered[8 * BLOCK] __attribute__((aligned(64)));
    double turned[2 * BLOCK] = {0}; /* a block goes in at an offset; the halves are added last */
    cursor c;
    c.at = data;
    if (layout) start(&c, layout, bytes);
    for (int64_t done = 0; done < count; block++, done += BLOCK) {
        int length = count - done < BLOCK ? (int)(count - done) : BLOCK;
        const char *values = layout ? gather_block(&c, gathered, length, bytes) : data + done * bytes;
        /* A digest's block has half as many values of eight bytes. */
        for (int at = 0, most = bytes == 8 ? BLOCK / 2 : BLOCK; sign > 0 && at < length; at += most) {
            int part = length - at < most ? length - at : most;
            totals[BLOCK] += sum_block(values + at * bytes, part, kind, 1).squares;
        }
        uint64_t key = block_key(block);
        project_block(values, length, kind, (uint32_t)key, turned + (key >> 32) % BLOCK);
    }
    for (int i = 0; i < BLOCK; i++) totals[i] += sign * (turned[i] + turned[BLOCK + i]);
}

/* Call once before measuring. `widest` allows no extension (0), AVX2 (1) or AVX-512 (2). */
EXPORT void tracker_prepare_1(int widest) {
    for (int column = 0; column < BLOCK; column++) {
        column_keys[column] = (int32_t)(block_key(column - BLOCK) >> 32) | 1;
        lane_keys[column % 2][column / 2] = column_keys[column];
    }
    sum_block = plain_block, project_block = plain_projection;
    (void)widest;
#if defined(__x86_64__)
    /* Every processor with these two has F16C, which older compilers cannot ask about. */
    if (widest > 0 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        sum_block = widest > 1 && __builtin_cpu_supports("avx512f") ? avx512_block : avx2_block;
        project_block = avx2_projection;
    }
#endif
}

typedef struct { const char *data; int64_t count; int kind; const int64_t *layout; } tensor;

/* Per tensor, a table holds an address, a number of elements and a kind. A negative kind is the
 * complement of the real one, and a layout follows it. */
INLINE tensor next_tensor(const int64_t **table) {
    const int64_t *row = *table;
    tensor t = {(const char *)(intptr_t)row[0], row[0] ? row[1] : 0,
                (int)(row[2] < 0 ? ~row[2] : row[2]), row[2] < 0 ? row + 3 : NULL};
    *table += t.layout ? 4 + 2 * t.layout[0] : 3;
    return t;
}

EXPORT void tracker_project_1(const int64_t *table, int64_t tensors, int64_t seed,
                              int64_t sign, double *totals) {
    for (int64_t t = 0; t < tensors; t++, totals += BLOCK + 1) {
        tensor own = next_tensor(&table);
        project_tensor(own.data, own.count, own.kind, own.layout, seed << 32, (int)sign, totals);
    }
}

EXPORT void tracker_measure_1(const int64_t *table, int64_t tensors, uint64_t *digests,
                              double *norms) {
    for (int64_t t = 0; t < tensors; t++) {
        tensor own = next_tensor(&table);
        double scale = 1;
        sums found = sum_tensor(own.data, own.count, own.kind, own.layout, scale);
        if (own.kind == F64 && (found.squares > DBL_MAX || found.squares < 1e-280)) {
            scale = found.squares > 1 ? 0x1p-600 : 0x1p600;
            found = sum_tensor(own.data, own.count, own.kind, own.layout, scale);
        }
        double root = sqrt(found.squares), norm = root / scale;
        digests[t] = found.digest;
        norms[t] = root <= DBL_MAX && norm > DBL_MAX ? DBL_MAX : norm;
    }
}
