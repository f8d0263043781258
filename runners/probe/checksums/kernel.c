/* Digests and norms of tensors in host memory, in one pass. definition.py defines both.
 * Also their projections and sketches, which the definition.py of those two folders define.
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
#define AHEAD 18432 /* bytes, into the second-level cache: far enough to keep memory busy */
#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))

/* In the order of c_kernel.py's KINDS. */
enum kind { F32, BF16, F16, F64, I8, U8, I16, I32, I64 };
static const int BYTES[] = {4, 2, 2, 8, 1, 1, 2, 4, 8};

typedef struct { uint64_t digest; double squares; } sums;
typedef sums block_function(const char *data, int count, int kind, double scale);
typedef double projection_function(const char *data, int count, int kind, uint32_t key, double *into);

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

static sums plain_block(const char *data, int count, int kind, double scale) {
    return any_block(data, count, kind, scale);
}

#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define AVX512 __attribute__((target("avx2,fma,f16c,avx512f")))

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

/* A sketch cuts each row into segments, and a segment into vectors of LANES columns. Two vectors at
 * the same distance from the segment's middle have conjugate keys, which halves the products. A
 * segment's sums are then turned to its place, and the lanes to theirs once for many segments. */
#define SEGMENT 1024
#define PAIR (2 * LANES)
#define SEGMENTS 64 /* whose sums are added in float32 */
#define FREQUENCIES 8
#define COMPONENTS 18
#define KEYED 15  /* the first components; the others have no column frequency */
#define PADDED 24 /* components, to whole vectors */
#define MODULUS 0x80000000u

typedef struct { double real[PADDED], imaginary[PADDED]; } components;
typedef float lanes[LANES] __attribute__((aligned(64)));
typedef struct { lanes real[COMPONENTS], imaginary[COMPONENTS], sum, squares; } lane_sums;
typedef void segment_function(const char *data, int length, int kind, const char *ahead,
                              lane_sums *found);
typedef void sketch_function(const tensor *t, float *record);

static float pair_keys[SEGMENT / PAIR][2][FREQUENCIES];
static lanes lane_turns[2][COMPONENTS];
/* A component's frequencies are `by_row + by_width * columns` and `by_column`. */
static uint32_t by_row[PADDED], by_width[PADDED], by_column[PADDED];

/* Each exp(2 pi i turn / MODULUS): a series for an eighth of the angle, squared three times. */
INLINE void set_turns(components *restrict into, const uint32_t *restrict turns) {
    for (int k = 0; k < PADDED; k++) {
        double x = (int32_t)(turns[k] << 1) * (3.14159265358979323846 / 8 / MODULUS), xx = x * x;
        double real = 1, imaginary = 1;
        _Pragma("GCC unroll 6") for (int n = 12; n > 0; n -= 2) {
            real = 1 - real * (xx * (1.0 / (n * (n - 1))));
            imaginary = 1 - imaginary * (xx * (1.0 / (n * (n + 1))));
        }
        imaginary *= x;
        _Pragma("GCC unroll 3") for (int n = 0; n < 3; n++) {
            double squared = real * real - imaginary * imaginary;
            imaginary *= 2 * real, real = squared;
        }
        into->real[k] = real, into->imaginary[k] = imaginary;
    }
}

/* What a move by so many rows and columns does to each component. */
INLINE void set_move(components *into, int64_t rows, int64_t columns, int64_t width) {
    uint32_t turns[PADDED];
    for (int k = 0; k < PADDED; k++)
        turns[k] = by_row[k] * (uint32_t)rows + by_width[k] * (uint32_t)(width * rows) +
                   by_column[k] * (uint32_t)columns;
    set_turns(into, turns);
}

/* Of `found`, it sets the first FREQUENCIES components. A pass takes as many as have registers. */
#define SEGMENT_SUMS(TARGET, name, vector, at_once, LOAD, MULTIPLY_ADD)                          \
    TARGET INLINE void name##_of(const char *data, int length, int kind, const char *ahead,      \
                                 lane_sums *found) {                                             \
        const char *middle = data + length / 2 * BYTES[kind];                                    \
        for (int lane = 0; lane < LANES; lane += sizeof(vector) / sizeof(float))                 \
            _Pragma("GCC unroll 2") for (int first = 0; first < FREQUENCIES; first += at_once) { \
                vector real[at_once] = {{0}}, imaginary[at_once] = {{0}};                        \
                vector sum = {0}, squares = {0}, zero = {0};                                     \
                for (int64_t d = 0; d < length / PAIR; d++) {                                    \
                    vector high = LOAD(middle + (d * LANES + lane) * BYTES[kind], kind);         \
                    vector low = LOAD(middle + (lane - LANES - d * LANES) * BYTES[kind], kind);  \
                    vector even = high + low, odd = high - low;                                  \
                    for (int line = 0; !first && line < PAIR * BYTES[kind]; line += 64)          \
                        __builtin_prefetch(ahead + d * PAIR * BYTES[kind] + line, 0, 2);         \
                    if (!first) sum += even, squares += MULTIPLY_ADD(high, high, low * low);     \
                    _Pragma("GCC unroll 8") for (int k = 0; k < at_once; k++) {                  \
                        vector cosine = pair_keys[d][0][first + k] - zero;                       \
                        vector sine = pair_keys[d][1][first + k] - zero;                         \
                        real[k] = MULTIPLY_ADD(even, cosine, real[k]);                           \
                        imaginary[k] = MULTIPLY_ADD(odd, sine, imaginary[k]);                    \
                    }                                                                            \
                }                                                                                \
                _Pragma("GCC unroll 8") for (int k = 0; k < at_once; k++) {                      \
                    *(vector *)(found->real[first + k] + lane) = real[k];                        \
                    *(vector *)(found->imaginary[first + k] + lane) = imaginary[k];              \
                }                                                                                \
                if (!first) *(vector *)(found->sum + lane) = sum;                                \
                if (!first) *(vector *)(found->squares + lane) = squares;                        \
            }                                                                                    \
    }                                                                                            \
    TARGET static void name(const char *data, int length, int kind, const char *ahead,           \
                            lane_sums *found) {                                                  \
        if (kind == F32) name##_of(data, length, F32, ahead, found);                             \
        if (kind == BF16) name##_of(data, length, BF16, ahead, found);                           \
        if (kind == F16) name##_of(data, length, F16, ahead, found);                             \
    }

INLINE void convert(float *restrict into, const char *restrict data, int count, int kind) {
    const uint16_t *halves = (const uint16_t *)data;
    switch (kind) {
    case F32: memcpy(into, data, count * sizeof *into); break;
    case BF16: for (int i = 0; i < count; i++) into[i] = from_bits((uint32_t)halves[i] << 16); break;
    case F16: for (int i = 0; i < count; i++) into[i] = from_bits(half_bits(halves[i])); break;
    case F64: for (int i = 0; i < count; i++) into[i] = (float)((const double *)data)[i];
    }
}

INLINE void turn(components *restrict keys, const components *restrict move) {
    for (int k = 0; k < PADDED; k++) {
        double real = keys->real[k], imaginary = keys->imaginary[k];
        keys->real[k] = real * move->real[k] - imaginary * move->imaginary[k];
        keys->imaginary[k] = real * move->imaginary[k] + imaginary * move->real[k];
    }
}

#define EACH_LANE _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++)

/* The definition's keyed families take the first 8, 4 and 3 column frequencies. */
INLINE void add_segment(lane_sums *restrict total, const lane_sums *restrict found,
                        const components *restrict keys) {
    float cosines[PADDED], sines[PADDED];
    for (int k = 0; k < PADDED; k++)
        cosines[k] = (float)keys->real[k], sines[k] = (float)keys->imaginary[k];
    _Pragma("GCC unroll 18") for (int k = 0; k < COMPONENTS; k++) {
        const float cosine = cosines[k], sine = sines[k];
        const int own = k < FREQUENCIES ? k : k % 4;
        EACH_LANE {
            float real = k < KEYED ? found->real[own][lane] : found->sum[lane];
            float imaginary = found->imaginary[own][lane];
            total->real[k][lane] += k < KEYED ? real * cosine - imaginary * sine : real * cosine;
            total->imaginary[k][lane] += k < KEYED ? real * sine + imaginary * cosine : real * sine;
        }
    }
    EACH_LANE total->sum[lane] += found->sum[lane], total->squares[lane] += found->squares[lane];
}

typedef float four __attribute__((vector_size(16)));

INLINE float sum_of_lanes(const lanes values) {
    const four *quarters = (const four *)values;
    four sum = (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]);
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

INLINE void add_lanes(double *restrict record, const lane_sums *restrict total) {
    record[0] += sum_of_lanes(total->squares), record[1] += sum_of_lanes(total->sum);
    for (int k = 0; k < COMPONENTS; k++) {
        const float *cosine = lane_turns[0][k], *sine = lane_turns[1][k];
        lanes real, imaginary;
        EACH_LANE {
            real[lane] = total->real[k][lane] * cosine[lane] - total->imaginary[k][lane] * sine[lane];
            imaginary[lane] = total->real[k][lane] * sine[lane] + total->imaginary[k][lane] * cosine[lane];
        }
        record[2 + 2 * k] += sum_of_lanes(real), record[3 + 2 * k] += sum_of_lanes(imaginary);
    }
}

/* `record` gets the norm, the sum and the components. */
INLINE void any_sketch(const tensor *t, float *record, segment_function *sum_segment) {
    const int64_t columns = t->count ? t->columns : 1, rows = t->count / columns;
    const int64_t per_row = (columns + SEGMENT - 1) / SEGMENT;
    const int length = (int)((columns + per_row * PAIR - 1) / (per_row * PAIR) * PAIR);
    const int64_t last = (columns - 1) / length * length; /* the column of a row's last segment */
    components keys, to_next_segment, to_next_row;
    set_move(&keys, 0, (length - LANES) / 2, columns);
    set_move(&to_next_segment, 0, length, columns);
    set_move(&to_next_row, 1, -last, columns);
    float padded[SEGMENT] __attribute__((aligned(64)));
    char gathered[8 * SEGMENT] __attribute__((aligned(64)));
    double sums[2 + 2 * COMPONENTS] = {0};
    cursor c;
    begin(&c, t);
    for (int64_t row = 0, column = 0; row < rows;) {
        lane_sums found, total;
        memset(&total, 0, sizeof total);
        for (int added = 0; added < SEGMENTS && row < rows; added++) {
            const int ends_row = column == last, count = ends_row ? (int)(columns - last) : length;
            const char *values = next_values(&c, t, gathered, count), *ahead = values + AHEAD;
            if (count == length && t->kind != F64) {
                sum_segment(values, length, t->kind, ahead, &found);
            } else {
                for (int at = count / PAIR * PAIR; at < length; at += PAIR)
                    memset(padded + at, 0, PAIR * sizeof *padded);
                convert(padded, values, count, t->kind);
                sum_segment((const char *)padded, length, F32, ahead, &found);
            }
            add_segment(&total, &found, &keys);
            turn(&keys, ends_row ? &to_next_row : &to_next_segment);
            row += ends_row, column = ends_row ? 0 : column + length;
        }
        add_lanes(sums, &total);
    }
    sums[0] = sqrt(sums[0]);
    for (int i = 0; i < 2 + 2 * COMPONENTS; i++) record[i] = (float)sums[i];
}

INLINE four load_four(const char *data, int kind) {
    four values;
    convert((float *)&values, data, 4, kind);
    return values;
}

#define UNFUSED(x, y, z) ((x) * (y) + (z))
SEGMENT_SUMS(, plain_segment, four, 4, load_four, UNFUSED)
static void plain_sketch(const tensor *t, float *record) { any_sketch(t, record, plain_segment); }

#if defined(__x86_64__)
SEGMENT_SUMS(AVX2, avx2_segment, __m256, 4, load_eight, _mm256_fmadd_ps)
AVX2 static void avx2_sketch(const tensor *t, float *record) {
    any_sketch(t, record, avx2_segment);
}

SEGMENT_SUMS(AVX512, avx512_segment, __m512, 8, load_sixteen, _mm512_fmadd_ps)
AVX512 static void avx512_sketch(const tensor *t, float *record) {
    any_sketch(t, record, avx512_segment);
}
#endif

static sketch_function *sketch_tensor = plain_sketch;

/* Short rows would leave most lanes empty. The flat family is that of the values as one row. The
 * others are those of the transposed matrix, in which neighbours and the last two families swap. */
static void sketch_narrow(const tensor *t, float *record) {
    const int64_t rows = t->count / t->columns, layout[] = {2, t->columns, rows, 1, t->columns};
    float other[2 + 2 * COMPONENTS];
    sketch_tensor(&(tensor){t->data, t->kind, t->count, t->count, NULL}, record);
    sketch_tensor(&(tensor){t->data, t->kind, t->count, rows, layout}, other);
    for (int k = 0; k < COMPONENTS; k++) {
        int from = k < 8 ? k ^ 1 : k < KEYED ? k + 3 : k - 3;
        if (k < 8 || k >= 12) memcpy(record + 2 + 2 * k, other + 2 + 2 * from, 2 * sizeof *other);
    }
}

/* `rates` has `by_row`, `by_width` and `by_column` for each component in turn. */
static void prepare_sketches(const int64_t *rates) {
    components keys;
    for (int k = 0; k < COMPONENTS; k++, rates += 3) {
        by_row[k] = (uint32_t)rates[0], by_width[k] = (uint32_t)rates[1];
        by_column[k] = (uint32_t)rates[2];
    }
    for (int d = 0; d < SEGMENT / PAIR; d++) {
        set_move(&keys, 0, d * LANES + LANES / 2, 0);
        for (int k = 0; k < FREQUENCIES; k++)
            pair_keys[d][0][k] = (float)keys.real[k], pair_keys[d][1][k] = (float)keys.imaginary[k];
    }
    for (int lane = 0; lane < LANES; lane++) {
        set_move(&keys, 0, lane, 0);
        for (int k = 0; k < COMPONENTS; k++) {
            lane_turns[0][k][lane] = (float)keys.real[k];
            lane_turns[1][k][lane] = (float)keys.imaginary[k];
        }
    }
}

/* Call once before measuring. `widest` allows no extension (0), AVX2 (1) or AVX-512 (2). */
EXPORT void tracker_prepare_2(int widest, const int64_t *rates) {
    for (int column = 0; column < BLOCK; column++) {
        column_keys[column] = (int32_t)(block_key(column - BLOCK) >> 32) | 1;
        lane_keys[column % 2][column / 2] = column_keys[column];
    }
    prepare_sketches(rates);
    sum_block = plain_block, project_block = plain_projection, sketch_tensor = plain_sketch;
    (void)widest;
#if defined(__x86_64__)
    /* Every processor with these two has F16C, which older compilers cannot ask about. */
    if (widest > 0 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        sum_block = avx2_block, project_block = avx2_projection, sketch_tensor = avx2_sketch;
        if (widest > 1 && __builtin_cpu_supports("avx512f"))
            sum_block = avx512_block, project_block = avx512_projection, sketch_tensor = avx512_sketch;
    }
#endif
}

/* Each of these takes a table, the tensors' addresses, and their number. Where it also takes
 * positions, those say where in the results each tensor's belong. */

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

EXPORT void tracker_project_2(const int64_t *table, const uint64_t *addresses, int64_t tensors,
                              const int64_t *positions, int64_t seed, int64_t sign, double *totals,
                              int64_t width) {
    for (int64_t t = 0; t < tensors; t++) {
        tensor own = next_tensor(&table, addresses[t]);
        if (width == BLOCK || own.count <= width)
            project_tensor(&own, seed << 32, (int)sign, totals + positions[t] * (width + 1), (int)width);
    }
}

EXPORT void tracker_sketch_2(const int64_t *table, const uint64_t *addresses, int64_t tensors,
                             float *records) {
    for (int64_t t = 0; t < tensors; t++, records += 2 + 2 * COMPONENTS) {
        tensor own = next_tensor(&table, addresses[t]);
        int is_narrow = own.count && own.columns < 2 * PAIR && own.count > 64 * own.columns;
        (is_narrow && !own.layout ? sketch_narrow : sketch_tensor)(&own, records);
    }
}

/* As `mark` of gradient_marks.py. */
EXPORT void tracker_mark_2(const uint64_t *digests, const double *norms, const char *present,
                           int64_t count, uint16_t *marks) {
    for (int64_t t = 0; t < count; t++)
        marks[t] = !present[t] ? 0 : !norms[t] ? 1 : !isfinite(norms[t]) ? 2 : 3 + digests[t] % 65521;
}

/* As `code_of` of ../norm_codes.py. `room` is the number of norms and of codes. */
EXPORT void tracker_encode_2(const int64_t *positions, int64_t count, const double *norms,
                             double divisor, uint16_t *codes, int64_t room) {
    for (int64_t t = 0; t < count; t++) {
        if ((uint64_t)positions[t] >= (uint64_t)room) continue;
        double norm = fabs(norms[positions[t]] / divisor), code = log2(norm) * 512 + 32768.5;
        codes[positions[t]] = !norm ? 1 : !isfinite(norm) ? 2 : code > 65535 ? 65535 : code > 3 ? code : 3;
    }
}
