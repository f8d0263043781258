/* The sketch of a tensor. ../../sketches/definition.py defines it. */
#include <math.h>

#include "prepare.h"

/* A sketch cuts each row into segments, and a segment into vectors of LANES columns. Two vectors at
 * the same distance from the segment's middle have conjugate keys, which halves the products. A
 * segment's sums are then turned to its place, and the lanes to theirs once for many segments.
 *
 * Short rows would leave most lanes empty. So a narrow matrix is cut into strips of LANES columns,
 * and its segments run down those, with the rows' frequencies in place of the columns'. */
#define SEGMENT 1024
#define PAIR (2 * LANES)
#define SEGMENTS 64 /* whose sums are added in float32 */
#define ACROSS 8 /* the first components, which have every column frequency */
#define DOWN 12  /* and those that have every row frequency */
#define COMPONENTS 18
#define KEYED 15  /* the others have no column frequency */
#define PADDED 24 /* components, to whole vectors */
#define MODULUS 0x80000000u

typedef struct { double real[PADDED], imaginary[PADDED]; } components;
typedef float lanes[LANES] __attribute__((aligned(64)));
typedef struct { lanes real[COMPONENTS], imaginary[COMPONENTS], sum, squares; } lane_sums;
typedef float pair_keys[SEGMENT / PAIR][2][DOWN]; /* by distance: cosines, then sines */
typedef lanes lane_turns[2][COMPONENTS];
/* `stride` is from one vector to the next, in values. `ahead` is laid out as `data` is. */
typedef struct { const char *data, *ahead; int kind, pairs; int64_t stride; } segment;
typedef void segment_function(const segment *s, const pair_keys keys, lane_sums *found);
typedef void sketch_function(const tensor *t, float *record);

static pair_keys pairs_across;
static lane_turns lanes_across;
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

/* Of `found`, it sets the first `count` components. A pass takes as many as have registers. */
#define SEGMENT_SUMS(TARGET, name, vector, at_once, LOAD, MULTIPLY_ADD)                            \
    TARGET INLINE void name##_of(const segment *s, const pair_keys keys, lane_sums *found,         \
                                 int kind, int count) {                                            \
        const int64_t step = (count == ACROSS ? LANES : s->stride) * BYTES[kind];                  \
        const char *middle = s->data + s->pairs * step;                                            \
        for (int lane = 0; lane < LANES; lane += sizeof(vector) / sizeof(float))                   \
            _Pragma("GCC unroll 3") for (int first = 0; first < count; first += at_once) {         \
                const int taken = count < at_once ? count : at_once;                               \
                vector real[at_once] = {{0}}, imaginary[at_once] = {{0}};                          \
                vector sum = {0}, squares = {0}, zero = {0};                                       \
                for (int64_t d = 0; d < s->pairs; d++) {                                           \
                    vector high = LOAD(middle + d * step + lane * BYTES[kind], kind);              \
                    vector low = LOAD(middle - (d + 1) * step + lane * BYTES[kind], kind);         \
                    vector even = high + low, odd = high - low;                                    \
                    for (int line = 0; !first && line < (step < 64 ? 1 : 2); line++)               \
                        __builtin_prefetch(s->ahead + (2 * d + line) * step, 0, 2);                \
                    if (!first) sum += even, squares += MULTIPLY_ADD(high, high, low * low);       \
                    _Pragma("GCC unroll 12") for (int k = 0; k < taken; k++) {                     \
                        vector cosine = keys[d][0][first + k] - zero;                              \
                        vector sine = keys[d][1][first + k] - zero;                                \
                        real[k] = MULTIPLY_ADD(even, cosine, real[k]);                             \
                        imaginary[k] = MULTIPLY_ADD(odd, sine, imaginary[k]);                      \
                    }                                                                              \
                }                                                                                  \
                _Pragma("GCC unroll 12") for (int k = 0; k < taken; k++) {                         \
                    *(vector *)(found->real[first + k] + lane) = real[k];                          \
                    *(vector *)(found->imaginary[first + k] + lane) = imaginary[k];                \
                }                                                                                  \
                if (!first) *(vector *)(found->sum + lane) = sum;                                  \
                if (!first) *(vector *)(found->squares + lane) = squares;                          \
            }                                                                                      \
    }                                                                                              \
    TARGET INLINE void name##_by_kind(const segment *s, const pair_keys keys, lane_sums *found,    \
                                      int count) {                                                 \
        if (s->kind == F32) name##_of(s, keys, found, F32, count);                                 \
        if (s->kind == BF16) name##_of(s, keys, found, BF16, count);                               \
        if (s->kind == F16) name##_of(s, keys, found, F16, count);                                 \
    }                                                                                              \
    TARGET static void name##_across(const segment *s, const pair_keys keys, lane_sums *found) {   \
        name##_by_kind(s, keys, found, ACROSS);                                                    \
    }                                                                                              \
    TARGET static void name##_down(const segment *s, const pair_keys keys, lane_sums *found) {     \
        name##_by_kind(s, keys, found, DOWN);                                                      \
    }                                                                                              \
    TARGET static void name##_sketch(const tensor *t, float *record) {                             \
        any_sketch(t, record, name##_across, name##_down);                                         \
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

/* Which of the `count` components of a segment has this one's frequency; -1 where that is 0. */
INLINE int source_of(int k, int count) {
    if (k < count) return k;
    if (count == ACROSS) return k < KEYED ? k % 4 : -1;
    return k < KEYED ? -1 : (k - KEYED) ^ 1;
}

INLINE void add_segment(lane_sums *restrict total, const lane_sums *restrict found,
                        const components *restrict keys, int count) {
    float cosines[PADDED], sines[PADDED];
    for (int k = 0; k < PADDED; k++)
        cosines[k] = (float)keys->real[k], sines[k] = (float)keys->imaginary[k];
    _Pragma("GCC unroll 18") for (int k = 0; k < COMPONENTS; k++) {
        const float cosine = cosines[k], sine = sines[k];
        const int own = source_of(k, count);
        EACH_LANE {
            float real = own < 0 ? found->sum[lane] : found->real[own][lane];
            float imaginary = own < 0 ? 0 : found->imaginary[own][lane];
            total->real[k][lane] += own < 0 ? real * cosine : real * cosine - imaginary * sine;
            total->imaginary[k][lane] += own < 0 ? real * sine : real * sine + imaginary * cosine;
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

INLINE void add_lanes(double *restrict record, const lane_sums *restrict total, lane_turns turns) {
    record[0] += sum_of_lanes(total->squares), record[1] += sum_of_lanes(total->sum);
    for (int k = 0; k < COMPONENTS; k++) {
        const float *cosine = turns[0][k], *sine = turns[1][k];
        lanes real, imaginary;
        EACH_LANE {
            real[lane] = total->real[k][lane] * cosine[lane] - total->imaginary[k][lane] * sine[lane];
            imaginary[lane] = total->real[k][lane] * sine[lane] + total->imaginary[k][lane] * cosine[lane];
        }
        record[2 + 2 * k] += sum_of_lanes(real), record[3 + 2 * k] += sum_of_lanes(imaginary);
    }
}

/* For vectors that lie so many rows and columns apart, both even. */
INLINE void set_pair_keys(pair_keys into, int pairs, int64_t rows, int64_t columns, int64_t width) {
    components keys, to_next;
    set_move(&keys, rows / 2, columns / 2, width);
    set_move(&to_next, rows, columns, width);
    for (int d = 0; d < pairs; d++, turn(&keys, &to_next))
        for (int k = 0; k < DOWN; k++)
            into[d][0][k] = (float)keys.real[k], into[d][1][k] = (float)keys.imaginary[k];
}

/* For a vector that begins at this flat index. */
INLINE void set_lane_turns(lane_turns into, int64_t first, int64_t width) {
    components keys;
    for (int lane = 0; lane < LANES; lane++) {
        set_move(&keys, (first + lane) / width, (first + lane) % width, width);
        for (int k = 0; k < COMPONENTS; k++)
            into[0][k][lane] = (float)keys.real[k], into[1][k][lane] = (float)keys.imaginary[k];
    }
}

INLINE void sum_across(const tensor *t, double *sums, segment_function *sum_segment) {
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
    cursor c;
    begin(&c, t);
    for (int64_t row = 0, column = 0; row < rows;) {
        lane_sums found, total;
        memset(&total, 0, sizeof total);
        for (int added = 0; added < SEGMENTS && row < rows; added++) {
            const int ends_row = column == last, count = ends_row ? (int)(columns - last) : length;
            const char *values = next_values(&c, t, gathered, count);
            segment s = {values, values + AHEAD, t->kind, length / PAIR, LANES};
            if (count < length || t->kind == F64) {
                for (int at = count / PAIR * PAIR; at < length; at += PAIR)
                    memset(padded + at, 0, PAIR * sizeof *padded);
                convert(padded, values, count, t->kind);
                s.data = (const char *)padded, s.kind = F32;
            }
            sum_segment(&s, pairs_across, &found);
            add_segment(&total, &found, &keys, ACROSS);
            turn(&keys, ends_row ? &to_next_row : &to_next_segment);
            row += ends_row, column = ends_row ? 0 : column + length;
        }
        add_lanes(sums, &total, lanes_across);
    }
}

/* A band is `height` rows, which fill whole vectors. A strip has one vector of each band. */
INLINE void sum_down(const tensor *t, int64_t height, double *sums, segment_function *sum_segment) {
    const int64_t band = height * t->columns, bands = (t->count + band - 1) / band;
    const int64_t segments = (bands * LANES + SEGMENT - 1) / SEGMENT;
    const int pairs = (int)((bands + 2 * segments - 1) / (2 * segments)), bytes = BYTES[t->kind];
    const int64_t span = 2 * pairs * band;
    float padded[SEGMENT] __attribute__((aligned(64)));
    components keys, to_next_segment;
    pair_keys by_distance;
    lane_turns turns;
    set_pair_keys(by_distance, pairs, height, 0, t->columns);
    set_move(&to_next_segment, 2 * pairs * height, 0, t->columns);
    for (int64_t top = 0; top < t->count; top += SEGMENTS * span)
        for (int64_t strip = 0; strip < band; strip += LANES) {
            const int64_t end = top + SEGMENTS * span < t->count ? top + SEGMENTS * span : t->count;
            lane_sums found, total;
            memset(&total, 0, sizeof total);
            set_move(&keys, top / t->columns + pairs * height - height / 2, 0, t->columns);
            for (int64_t at = top + strip; at < end; at += span) {
                const char *values = t->data + at * bytes;
                segment s = {values, values + 2 * span * bytes, t->kind, pairs, band};
                if (at + span - band + LANES > t->count || t->kind == F64) {
                    memset(padded, 0, pairs * PAIR * sizeof *padded);
                    for (int64_t v = 0, left = end - at; v < 2 * pairs && left > 0; v++, left -= band)
                        convert(padded + v * LANES, values + v * band * bytes,
                                left < LANES ? (int)left : LANES, t->kind);
                    s.data = (const char *)padded, s.kind = F32, s.stride = LANES;
                }
                sum_segment(&s, by_distance, &found);
                add_segment(&total, &found, &keys, DOWN);
                turn(&keys, &to_next_segment);
            }
            set_lane_turns(turns, strip, t->columns);
            add_lanes(sums, &total, turns);
        }
}

#define NARROW 128        /* columns, at most */
#define ROWS_PER_STRIP 32 /* at least: a strip's turns cost as much as those of so many rows */

/* `record` gets the norm, the sum and the components. */
INLINE void any_sketch(const tensor *t, float *record, segment_function *across,
                       segment_function *down) {
    double sums[2 + 2 * COMPONENTS] = {0};
    int64_t height = 2; /* even, so that a segment's middle is a row */
    while (height * t->columns % LANES) height *= 2;
    const int64_t strips = height * t->columns / LANES;
    if (t->count && !t->layout && t->columns <= NARROW &&
        t->count >= ROWS_PER_STRIP * strips * t->columns)
        sum_down(t, height, sums, down);
    else
        sum_across(t, sums, across);
    sums[0] = sqrt(sums[0]);
    for (int i = 0; i < 2 + 2 * COMPONENTS; i++) record[i] = (float)sums[i];
}

INLINE four load_four(const char *data, int kind) {
    four values;
    convert((float *)&values, data, 4, kind);
    return values;
}

#define UNFUSED(x, y, z) ((x) * (y) + (z))
SEGMENT_SUMS(, plain, four, 4, load_four, UNFUSED)
#if defined(__x86_64__)
SEGMENT_SUMS(AVX2, avx2, __m256, 4, load_eight, _mm256_fmadd_ps)
SEGMENT_SUMS(AVX512, avx512, __m512, DOWN, load_sixteen, _mm512_fmadd_ps)
#endif

static sketch_function *sketch_tensor;

/* `rates` has `by_row`, `by_width` and `by_column` for each component in turn. */
void prepare_sketches(enum extension widest, const int64_t *rates) {
    sketch_tensor = WIDEST(widest, sketch);
    for (int k = 0; k < COMPONENTS; k++, rates += 3) {
        by_row[k] = (uint32_t)rates[0], by_width[k] = (uint32_t)rates[1];
        by_column[k] = (uint32_t)rates[2];
    }
    set_pair_keys(pairs_across, SEGMENT / PAIR, 0, LANES, 0);
    set_lane_turns(lanes_across, 0, LANES);
}

EXPORT void tracker_sketch_2(const int64_t *table, const uint64_t *addresses, int64_t tensors,
                             float *records) {
    for (int64_t t = 0; t < tensors; t++, records += 2 + 2 * COMPONENTS) {
        tensor own = next_tensor(&table, addresses[t]);
        sketch_tensor(&own, records);
    }
}
