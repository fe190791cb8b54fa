"""The CPU kernel's C source. It is a string because transformers fetches only Python files.

It reads deltas as docs/format.md lays them out, and sums in float32. A token's sums run in one
order, whatever the batch and the number of threads.
"""

SOURCE = r"""
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined HAS_BFLOAT16 && __GNUC__ >= 10
#pragma GCC target("avx512bf16")
#define MULTIPLIES_PAIRS 1
#else
#define MULTIPLIES_PAIRS 0
#endif
#ifdef __FMA__
#include <immintrin.h>
#endif
#ifdef __AVX512F__
enum { LANES = 16, ROW_TILE = 4 };
#else
enum { LANES = 8, ROW_TILE = 2 };
#endif
enum { TOKEN_TILE = 4, RANK_TILE = 32, CHUNK = 16, PADDING = 16, PARALLEL_WORK = 100000 };
/* In place of a number of bits: two bfloat16 values in each lane, on both sides of a product. */
enum { PAIRS = 33 };
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* One expert's delta: two factors with one component a row, or a grid if `rank` is 0, or nothing
   if `bits` is. Each side may have `steps` or `exponents`. `corrections` are added to a grid at
   the flat indices in `places`. */
typedef struct { const uint8_t *exponents; const float *steps; } Scales;
typedef struct {
    int64_t bits, rank, outliers;
    const uint8_t *first, *second;
    Scales input, output;
    const float *strengths, *corrections;
    const int32_t *places;
} Delta;
typedef struct { int64_t inputs, outputs, transposed, experts; const Delta *deltas; } Layer;

/* `gates` is [units, experts], and a unit is `run` tokens. The deltas' products are added to that
   of `weight` and `bias`, or to y if there is neither. `half` says that these are bfloat16. */
typedef struct {
    const Layer *layer;
    const void *x, *weight, *bias;
    void *y;
    const float *gates;
    int64_t run, half;
} Call;

/* Up to CHUNK tokens on one expert, and where each one's sums are. */
typedef struct { int count, tokens[CHUNK]; float gates[CHUNK], *sums[CHUNK]; } Group;

static float POWERS[256];
__attribute__((constructor)) static void fill_powers(void) {
    for (int e = 0; e < 256; e++) POWERS[e] = exp2f(e / -8.0f);
}

static const int32_t TAIL[32] = {[16 ... 31] = -1};
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int planes_of(int bits) { return bits < 8 ? 8 / bits : 1; }
INLINE int width_of(int bits) { return bits < 8 ? 1 : bits / 8; }
INLINE int64_t length_of(int64_t size, int bits) {
    return (size + planes_of(bits) - 1) / planes_of(bits);
}

/* Element `at` onwards of a row, each in its own lane. 16 bits are bfloat16, and 32 float32. */
INLINE Ints load(const uint8_t *row, int64_t at, int bits) {
    if (bits >= 32) return *(const Ints *)(row + 4 * at);
#ifdef __AVX512F__
    if (bits == 16) return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((void *)(row + 2 * at)));
    return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((void *)(row + at)));
#else
    Ints codes;
    UNROLL for (int i = 0; i < LANES; i++)
        codes[i] = bits == 16 ? ((const uint16_t *)row)[at + i] : row[at + i];
    return codes;
#endif
}

INLINE Floats decode(Ints codes, int plane, int bits) {
    if (bits >= 16) return (Floats)(bits == 16 ? codes << 16 : codes);
    int top = (1 << bits) - 1;
#ifdef __AVX512F__
    if (bits <= 4) {
        Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        Floats levels = __builtin_convertvector(lanes & top, Floats) - top / 2.0f;
        return _mm512_permutexvar_ps((__m512i)(codes >> plane * bits), levels);
    }
#endif
    return __builtin_convertvector(codes >> plane * bits & top, Floats) - top / 2.0f;
}

/* Written out, since a compiler left to choose fuses some tiles' products and not others. */
INLINE Floats multiply_add(int bits, Floats a, Floats b, Floats sum) {
#if MULTIPLIES_PAIRS
    if (bits == PAIRS) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
#if defined __AVX512F__
    return _mm512_fmadd_ps(a, b, sum);
#elif defined __FMA__
    return _mm256_fmadd_ps(a, b, sum);
#else
    return a * b + sum;
#endif
}

INLINE float total(Floats sums) {
#ifdef __AVX512F__
    return _mm512_reduce_add_ps(sums);
#else
    return (sums[0] + sums[4] + (sums[2] + sums[6])) + (sums[1] + sums[5] + (sums[3] + sums[7]));
#endif
}

/* out[token][row] += scales[row] * dot(x[token], the row's levels), for rows `start` to `stop`. */
INLINE void dot_tile(int bits, int count, const uint8_t *codes, int64_t length, int64_t start,
                     int64_t stop, const float *x, int64_t stride, const float *scales,
                     float *const *out) {
    int64_t width = width_of(bits), bytes = length * width;
    const uint8_t *rows[ROW_TILE];
    Floats sums[ROW_TILE][TOKEN_TILE] = {0};
    UNROLL for (int r = 0; r < ROW_TILE; r++) rows[r] = codes + least(start + r, stop - 1) * bytes;
#define DOT_STEP(at, kept) { \
        Ints loaded[ROW_TILE]; \
        UNROLL for (int r = 0; r < ROW_TILE; r++) loaded[r] = load(rows[r], at, bits); \
        UNROLL for (int plane = 0; plane < planes_of(bits); plane++) \
            UNROLL for (int r = 0; r < ROW_TILE; r++) { \
                Floats levels = (Floats)((Ints)decode(loaded[r], plane, bits) & (kept)); \
                const float *own = x + plane * length + at; \
                UNROLL for (int t = 0; t < count; t++, own += stride) \
                    sums[r][t] = multiply_add(bits, levels, *(Floats *)own, sums[r][t]); \
            } \
    }
    int64_t at = 0, ahead = ROW_TILE * bytes + 4096;
    for (; at + LANES <= length; at += LANES) {
        UNROLL for (int line = 0; line < ROW_TILE * LANES * width; line += 64)
            __builtin_prefetch(rows[0] + ahead + ROW_TILE * at * width + line, 0, 2);
        DOT_STEP(at, -1)
    }
    /* The last load overlaps the one before, whose lanes are masked. */
    if (at < length) DOT_STEP(length - LANES, *(const Ints *)(TAIL + 16 - LANES + length - at))
    UNROLL for (int r = 0; r < ROW_TILE; r++)
        if (start + r < stop)
            UNROLL for (int t = 0; t < count; t++)
                out[t][start + r] += total(sums[r][t]) * (scales ? scales[start + r] : 1);
}

static __attribute__((noinline)) void add_lanes(float *target, Floats change, int first) {
    for (int i = first; i < LANES; i++) target[i] += change[i];
}

/* out[token] += scales * (sum over `rank` rows of x[token][row] * its levels), in some columns. */
INLINE void sum_tile(int bits, int count, const uint8_t *codes, int64_t length, int64_t rank,
                     int64_t start, int64_t stop, const float *x, int64_t stride,
                     const float *scales, float *const *out) {
    int64_t width = width_of(bits);
    for (int64_t from = start; from < stop; from += LANES) {
        int64_t at = least(from, length - LANES);
        Floats sums[8][TOKEN_TILE] = {0};
        UNROLL for (int line = 0; line < RANK_TILE * LANES * width; line += 64)
            __builtin_prefetch(codes + RANK_TILE * (length + from) * width + line, 0, 2);
        for (int64_t row = 0; row < rank; row++) {
            Ints loaded = load(codes + row * length * width, at, bits);
            UNROLL for (int plane = 0; plane < planes_of(bits); plane++)
                UNROLL for (int t = 0; t < count; t++) {
                    Floats factor = x[t * stride + row] - (Floats){0};
                    Floats levels = decode(loaded, plane, bits);
                    sums[plane][t] = multiply_add(bits, levels, factor, sums[plane][t]);
                }
        }
        UNROLL for (int plane = 0; plane < planes_of(bits); plane++)
            UNROLL for (int t = 0; t < count; t++) {
                Floats change = sums[plane][t] * *(const Floats *)(scales + plane * length + at);
                float *target = out[t] + plane * length + at;
                if (at == from) *(Floats *)target += change;
                else add_lanes(target, change, from - at);
            }
    }
}

/* Constant arguments let the compiler keep a tile's sums in registers. */
#define BY_COUNT(tile, bits, ...) switch (least(count - t, TOKEN_TILE)) { \
    case 1: tile(bits, 1, __VA_ARGS__); break; \
    case 2: tile(bits, 2, __VA_ARGS__); break; \
    case 3: tile(bits, 3, __VA_ARGS__); break; \
    default: tile(bits, 4, __VA_ARGS__); }
#define ARGUMENTS const uint8_t *codes, int64_t rows, int64_t size, const float *x, \
    int64_t stride, int count, const float *scales, float *const *out, int part, int parts

/* Both kinds take `part` of `parts` equal shares of the outputs. */
#define DOT_ROWS(bits) static void dot_rows_##bits(ARGUMENTS) { \
    int64_t length = length_of(size, bits), stop = rows * (part + 1) / parts; \
    for (int64_t row = rows * part / parts; row < stop; row += ROW_TILE) \
        for (int t = 0; t < count; t += TOKEN_TILE) \
            BY_COUNT(dot_tile, bits, codes, length, row, stop, x + t * stride, stride, scales, \
                     out + t) }
#define SUM_ROWS(bits) static void sum_rows_##bits(ARGUMENTS) { \
    int64_t length = length_of(size, bits), blocks = (length + LANES - 1) / LANES; \
    int64_t start = blocks * part / parts * LANES, stop = blocks * (part + 1) / parts * LANES; \
    for (int64_t row = 0; row < rows; row += RANK_TILE) \
        for (int t = 0; t < count; t += TOKEN_TILE) \
            BY_COUNT(sum_tile, bits, codes + row * length * width_of(bits), length, \
                     least(rows - row, RANK_TILE), start, stop, x + t * stride + row, stride, \
                     scales, out + t) }
DOT_ROWS(1) DOT_ROWS(2) DOT_ROWS(4) DOT_ROWS(8) DOT_ROWS(16) DOT_ROWS(32) DOT_ROWS(PAIRS)
SUM_ROWS(1) SUM_ROWS(2) SUM_ROWS(4) SUM_ROWS(16) SUM_ROWS(32)

/* By bits. */
static void (*const dot_rows[])(ARGUMENTS) = {
    [1] = dot_rows_1, [2] = dot_rows_2, [4] = dot_rows_4, [8] = dot_rows_8, [16] = dot_rows_16,
    [32] = dot_rows_32};
static void (*const sum_rows[])(ARGUMENTS) = {
    [1] = sum_rows_1, [2] = sum_rows_2, [4] = sum_rows_4, [16] = sum_rows_16, [32] = sum_rows_32};

static void widen(const void *values, int64_t start, int64_t size, int half, float *restrict out) {
    if (!half) memcpy(out, (const float *)values + start, 4 * size);
    else for (int64_t i = 0; i < size; i++) {
        union { uint32_t bits; float value; } wide = {((const uint16_t *)values)[start + i]};
        wide.bits <<= 16;
        out[i] = wide.value;
    }
}

static void narrow(const float *restrict sums, int64_t size, int half, void *out, int64_t start) {
    if (!half) memcpy((float *)out + start, sums, 4 * size);
    else for (int64_t i = 0; i < size; i++) {
        union { float value; uint32_t bits; } own = {sums[i]};
        uint32_t rounded = own.bits + 0x7fff + (own.bits >> 16 & 1);
        ((uint16_t *)out)[start + i] = sums[i] != sums[i] ? 0x7fc0 : rounded >> 16;
    }
}

static void read_scales(Scales scales, int64_t size, float *restrict out) {
    if (scales.steps) memcpy(out, scales.steps, 4 * size);
    else if (!scales.exponents) for (int64_t i = 0; i < size; i++) out[i] = 1;
    else for (int64_t i = 0; i < size; i++) out[i] = POWERS[scales.exponents[i]];
    memset(out + size, 0, 4 * PADDING);
}

static Group group_of(const Call *call, int expert, int64_t first, int count, float *sums) {
    const Layer *layer = call->layer;
    Group group = {0};
    for (int t = 0; t < count && layer->deltas[expert].bits; t++) {
        float gate = call->gates[(first + t) / call->run * layer->experts + expert];
        if (gate == 0) continue;
        group.tokens[group.count] = t, group.gates[group.count] = gate;
        group.sums[group.count++] = sums + t * (layer->outputs + PADDING);
    }
    return group;
}

/* The group's inputs, each times its gate and the delta's scales. */
static void gather(const Delta *delta, const Group *group, const float *x, int64_t size,
                   float *restrict scales, float *restrict out) {
    int64_t stride = size + PADDING;
    read_scales(delta->input, size, scales);
    for (int t = 0; t < group->count; t++)
        for (int64_t i = 0; i < stride; i++)
            out[t * stride + i] = x[group->tokens[t] * stride + i] * scales[i] * group->gates[t];
}

static void add_outliers(const Delta *delta, const Group *group, const float *x, int64_t size,
                         int64_t start, int64_t stop) {
    for (int64_t index = 0; index < delta->outliers; index++) {
        int32_t place = delta->places[index], row = place / (int32_t)size;
        int32_t column = place - row * size;
        for (int t = 0; t < group->count && row >= start && row < stop; t++)
            group->sums[t][row] += delta->corrections[index] * x[t * (size + PADDING) + column];
    }
}

/* `count` tokens from `first` on. Threads that share them own a part of the outputs each. */
static void run_chunk(const Call *call, int64_t first, int count, float *sums, float *inner,
                      float *x, int part, int parts) {
    const Layer *layer = call->layer;
    int64_t inputs = layer->inputs, outputs = layer->outputs, stride = inputs + PADDING;
    int64_t start = outputs * part / parts, stop = outputs * (part + 1) / parts;
    float *scaled = x + count * stride, *scales = scaled + count * stride, *rows[CHUNK];
    for (int t = 0; t < count; t++) {
        widen(call->x, (first + t) * inputs, inputs, call->half, x + t * stride);
        memset(x + t * stride + inputs, 0, 4 * PADDING);
        rows[t] = sums + t * (outputs + PADDING);
        float *mine = rows[t] + start;
        if (call->bias) widen(call->bias, start, stop - start, call->half, mine);
        else if (call->weight) memset(mine, 0, 4 * (stop - start));
        else widen(call->y, (first + t) * outputs + start, stop - start, call->half, mine);
        if (part == 0) memset(rows[t] + outputs, 0, 4 * PADDING);
    }
    if (call->weight && call->half && MULTIPLIES_PAIRS && inputs % 2 == 0 && inputs >= 2 * LANES) {
        const float *pairs = (const float *)call->x + first * inputs / 2;
        dot_rows_PAIRS(call->weight, outputs, inputs / 2, pairs, inputs / 2, count, NULL, rows,
                       part, parts);
    } else if (call->weight)
        dot_rows[call->half ? 16 : 32](call->weight, outputs, inputs, x, stride, count, NULL, rows,
                 part, parts);
    float *own = inner;
    for (int expert = 0; expert < layer->experts; expert++) {
        const Delta *delta = layer->deltas + expert;
        Group group = group_of(call, expert, first, count, sums);
        if (!group.count || (!delta->rank && layer->transposed)) continue;
        gather(delta, &group, x, inputs, scales, scaled);
        if (!delta->rank) {
            dot_rows[delta->bits](delta->first, outputs, inputs, scaled, stride, group.count,
                     delta->output.steps, group.sums, part, parts);
            add_outliers(delta, &group, scaled, inputs, start, stop);
            continue;
        }
        float *components[CHUNK];
        for (int t = 0; t < group.count; t++, own += delta->rank) {
            components[t] = own;
            for (int64_t r = delta->rank * part / parts; r < delta->rank * (part + 1) / parts; r++)
                own[r] = 0;
        }
        dot_rows[delta->bits](delta->first, delta->rank, inputs, scaled, stride, group.count,
                 delta->strengths, components, part, parts);
    }
    own = inner;
    for (int expert = 0, bits = 0; expert < layer->experts; expert++) {
        const Delta *delta = layer->deltas + expert;
        Group group = group_of(call, expert, first, count, sums);
        if (!group.count || (!delta->rank && !layer->transposed)) continue;
        /* The columns that a thread owns depend on the bits. */
        if (parts > 1 && bits != delta->bits) { _Pragma("omp barrier") }
        bits = delta->bits;
        if (!delta->rank) gather(delta, &group, x, inputs, scales, scaled);
        read_scales(delta->output, outputs, scales);
        if (delta->rank)
            sum_rows[bits](delta->second, delta->rank, outputs, own, delta->rank, group.count,
                     scales, group.sums, part, parts);
        else
            sum_rows[bits](delta->first, inputs, outputs, scaled, stride, group.count, scales,
                     group.sums, part, parts);
        own += group.count * delta->rank;
    }
    if (parts > 1) { _Pragma("omp barrier") }
    for (int t = 0; t < count; t++)
        narrow(rows[t] + start, stop - start, call->half, call->y, (first + t) * outputs + start);
}

/* Returns 0, or 1 if memory ran out. */
int apply_layer(const Layer *layer, const void *x, const void *weight, const void *bias, void *y,
                int64_t tokens, const float *gates, int64_t run, int64_t half, int64_t threads) {
    Call call = {layer, x, weight, bias, y, gates, run, half};
    int64_t inputs = layer->inputs, outputs = layer->outputs, count = least(tokens, CHUNK);
    int64_t ranks = 0, work = weight ? inputs * outputs : 0;
    for (int expert = 0; expert < layer->experts; expert++) {
        const Delta *delta = layer->deltas + expert;
        ranks += delta->rank;
        if (delta->bits) work += delta->rank ? delta->rank * (inputs + outputs) : inputs * outputs;
    }
    if (work * tokens < PARALLEL_WORK) threads = 1;
    /* With tokens enough, each thread takes whole chunks and waits for no other. */
    int apart = tokens >= 4 * CHUNK * threads;
    int64_t shared = (count * (outputs + PADDING + ranks) + 15) / 16 * 16;
    int64_t private = ((2 * count + 1) * (inputs + PADDING) + outputs + 15) / 16 * 16;
    int64_t teams = apart ? threads : 1;
    float *memory = malloc(4 * (teams * shared + threads * private + 16));
    if (!memory) return 1;
    float *aligned = (float *)(((uintptr_t)memory + 63) / 64 * 64);
#pragma omp parallel num_threads(threads) if (threads > 1)
    {
        int thread = omp_get_thread_num(), team = omp_get_num_threads();
        float *sums = aligned + (apart ? thread : 0) * shared;
        float *inner = sums + count * (outputs + PADDING);
        float *own = aligned + teams * shared + thread * private;
        if (apart) {
#pragma omp for schedule(dynamic) nowait
            for (int64_t first = 0; first < tokens; first += CHUNK)
                run_chunk(&call, first, least(tokens - first, CHUNK), sums, inner, own, 0, 1);
        } else
            for (int64_t at = 0; at < tokens; at += CHUNK)
                run_chunk(&call, at, least(tokens - at, CHUNK), sums, inner, own, thread, team);
    }
    free(memory);
    return 0;
}

/* Writes gate * row scales * levels * column scales, in bfloat16. */
static int unpack(int bits, const uint8_t *codes, int64_t rows, int64_t size, const float *by_row,
                  Scales by_column, float gate, uint16_t *out) {
    float *scales = malloc(8 * (size + PADDING));
    if (!scales) return 1;
    float *row = scales + size + PADDING;
    read_scales(by_column, size, scales);
    int64_t length = length_of(size, bits);
    int top = (1 << bits) - 1;
    for (int64_t r = 0; r < rows; r++, codes += length) {
        float scale = gate * (by_row ? by_row[r] : 1);
        for (int plane = 0, shift = 0; plane < planes_of(bits); plane++, shift += bits)
            for (int64_t i = 0, at = plane * length; i < length; i++, at++)
                row[at] = ((codes[i] >> shift & top) - top / 2.0f) * scales[at] * scale;
        narrow(row, size, 1, out, r * size);
    }
    free(scales);
    return 0;
}

/* A delta of up to 4 bits, as its two factors or as its grid. Returns as apply_layer does. */
int unpack_delta(const Layer *layer, int64_t expert, float gate, void *first, void *second) {
    const Delta *own = layer->deltas + expert;
    int64_t bits = own->bits, rank = own->rank, inputs = layer->inputs, outputs = layer->outputs;
    if (rank)
        return unpack(bits, own->first, rank, inputs, own->strengths, own->input, gate, first)
            || unpack(bits, own->second, rank, outputs, NULL, own->output, 1, second);
    if (layer->transposed)
        return unpack(bits, own->first, inputs, outputs, own->input.steps, own->output, gate,
                      first);
    return unpack(bits, own->first, outputs, inputs, own->output.steps, own->input, gate, first);
}
"""
