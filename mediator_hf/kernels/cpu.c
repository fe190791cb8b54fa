/* Compute y = x @ weight.T + bias + sum of coefficient * x @ delta.T from the deltas' stored codes.

   cpu.py compiles this file and calls its four exported functions. The codes are laid out as
   docs/reference/format.md says: a row of `size` codes of under 8 bits takes `length` bytes, and
   column c is in "plane" c / length of byte c % length. One load therefore yields a vector of
   consecutive columns for each plane.

   All sums are in float32. A token's sums run in one order, whatever the batch and the number of
   threads, so its output never depends on its neighbours. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined __AVX2__
#include <immintrin.h>
#elif defined __aarch64__
#include <arm_neon.h>
#endif

/* ---- What cpu.py passes in ------------------------------------------------------------------ */

/* The scale of each channel is steps[i], or else 2 ** (-exponents[i] / 8), or else 1. */
typedef struct {
    const uint8_t *exponents;
    const float *steps;
} Scales;

/* One expert's delta for one layer.

   With a `rank`, it is two factors with one component a row: `first` is [rank, inputs] and
   `second` is [rank, outputs], with a strength for each component. With rank 0, `first` is a grid
   of [outputs, inputs], or [inputs, outputs] in a transposed layer. A grid may have `outliers`
   corrections, which are added at the flat indices in `places`. */
typedef struct {
    int64_t bits, rank, outliers;
    const uint8_t *first, *second;
    Scales input, output;
    const float *strengths, *corrections;
    const int32_t *places;
} Delta;

/* A linear layer, with the deltas of the experts that the current routes use. */
typedef struct {
    int64_t inputs, outputs, transposed, experts;
    const Delta *deltas;
} Layer;

/* The entry points of the OpenMP runtime that torch has loaded. This file links to no runtime,
   since a second one would fight torch's for the cores, and on macOS would abort the process. */
static struct {
    void (*parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
    void (*barrier)(void);
    int (*thread_number)(void), (*thread_count)(void);
} openmp;

/* Until this is called, everything runs on the calling thread. */
void use_openmp(void *parallel, void *barrier, void *thread_number, void *thread_count) {
    openmp.parallel = parallel;
    openmp.barrier = barrier;
    openmp.thread_number = thread_number;
    openmp.thread_count = thread_count;
}

/* ---- Vectors: the only part that depends on the processor ----------------------------------- */

#if defined __AVX512F__
enum { LANES = 16, REGISTERS = 32 };
#elif defined __AVX2__
enum { LANES = 8, REGISTERS = 16 };
#elif defined __aarch64__
enum { LANES = 4, REGISTERS = 32 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

/* An argument called `bits` is 1, 2, 4 or 8 for codes, or one of these. With BFLOAT16_PAIRS, each
   lane holds two bfloat16 values on both sides of a product, for AVX-512 to multiply directly. */
enum { BFLOAT16 = 16, FLOAT32 = 32, BFLOAT16_PAIRS = 33 };

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define UNROLL _Pragma("GCC unroll 8")
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t round_up(int64_t size, int64_t step) { return (size + step - 1) / step * step; }
INLINE int plane_count(int bits) { return bits < 8 ? 8 / bits : 1; }
INLINE int element_bytes(int bits) { return bits < 8 ? 1 : bits / 8; }

/* Return the number of elements in which a row of `size` values is stored. */
INLINE int64_t row_length(int64_t size, int bits) {
    return (size + plane_count(bits) - 1) / plane_count(bits);
}

/* Load LANES bytes, each into its own lane. Compilers vectorise the plain loop badly. */
INLINE Ints load_bytes(const uint8_t *source) {
#if defined __AVX512F__
    return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)source));
#elif defined __AVX2__
    return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)source));
#elif defined __aarch64__
    uint32_t four;
    memcpy(&four, source, sizeof four);
    return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
#else
    return (Ints){source[0], source[1], source[2], source[3]};
#endif
}

/* Load LANES bfloat16 values into the upper halves of the lanes, which makes them float32. */
INLINE Ints load_bfloat16(const uint16_t *source) {
#if defined __AVX512F__
    return (Ints)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((void *)source)), 16);
#elif defined __AVX2__
    /* One shuffle does the widening and the shift. An index of -1 gives a zero byte. */
    __m256i order = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,
                                     -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)source));
    return (Ints)_mm256_shuffle_epi8(twice, order);
#elif defined __aarch64__
    return (Ints)vshll_n_u16(vld1_u16(source), 16);
#else
    return (Ints){source[0], source[1], source[2], source[3]} << 16;
#endif
}

/* Load a row's elements from number `at` onwards, one in each lane. */
INLINE Ints load(const uint8_t *row, int64_t at, int bits) {
    if (bits >= FLOAT32) return *(const Ints *)(row + 4 * at);
    return bits == BFLOAT16 ? load_bfloat16((const uint16_t *)row + at) : load_bytes(row + at);
}

/* Load a vector that several products use. With few registers, GCC would load it for each. */
INLINE Floats load_once(const float *source) {
    Floats values = *(const Floats *)source;
#if defined __AVX2__ && !defined __AVX512F__
    __asm__("" : "+x"(values));
#endif
    return values;
}

/* Return the values in one plane of what was loaded. Codes become levels centred on zero. */
INLINE Floats decode(Ints loaded, int plane, int bits) {
    if (bits >= BFLOAT16) return (Floats)loaded;
    int top = (1 << bits) - 1;
    Ints codes = loaded >> plane * bits;
    /* A permutation looks the levels up in one step, since it ignores the higher bits. */
#if defined __AVX512F__
    if (bits <= 4) {
        Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        Floats levels = __builtin_convertvector(lanes & top, Floats) - top / 2.0f;
        return (Floats)_mm512_permutexvar_ps((__m512i)codes, (__m512)levels);
    }
#elif defined __AVX2__
    if (bits <= 2) {
        Ints lanes = {0, 1, 2, 3, 0, 1, 2, 3};
        Floats levels = __builtin_convertvector(lanes & top, Floats) - top / 2.0f;
        return (Floats)_mm256_permutevar_ps((__m256)levels, (__m256i)codes);
    }
#endif
    if (plane < plane_count(bits) - 1) codes &= top;
    return __builtin_convertvector(codes, Floats) - top / 2.0f;
}

/* Return a * b + sum. A compiler left to choose would fuse the products of some tiles and not of
   others, and a token's rounding would then depend on its place in the batch. */
INLINE Floats multiply_add(int bits, Floats a, Floats b, Floats sum) {
#ifdef __AVX512BF16__
    if (bits == BFLOAT16_PAIRS)
        return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
#else
    (void)bits;
#endif
#if defined __AVX512F__
    return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)sum);
#elif defined __AVX2__
    return (Floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)sum);
#elif defined __aarch64__
    return (Floats)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + sum;
#endif
}

INLINE float sum_of_lanes(Floats sums) {
#if defined __AVX512F__
    return _mm512_reduce_add_ps((__m512)sums);
#elif defined __AVX2__
    __m128 four = _mm256_castps256_ps128((__m256)sums) + _mm256_extractf128_ps((__m256)sums, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
#else
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
#endif
}

/* Return a mask of the last `count` lanes. */
INLINE Ints last_lanes(int64_t count) {
    static const int32_t zeros_then_ones[32] = {[16 ... 31] = -1};
    return *(const Ints *)(zeros_then_ones + 16 - LANES + count);
}

/* ---- Products of a few tokens with one packed matrix ---------------------------------------- */

enum {
    TOKEN_TILE = 4, /* the tokens that share each decoded vector */
    ROW_TILE = 4,   /* the rows that share each vector of inputs */
    RANK_TILE = 32, /* the rows that are summed in registers before the outputs are touched */
    CHUNK = 16,     /* the tokens that share one pass over a layer's weights */
    PADDING = 16,   /* the zeros after a row of floats, since the last plane may overhang it */
};

/* The matrix `codes` has `rows` rows of `size` values. Token t's inputs start at x[t * stride],
   and its results, times `scales`, are added to out[t]. */
typedef struct {
    const uint8_t *codes;
    int64_t rows, size;
    const float *x;
    int64_t stride;
    int tokens;
    const float *scales;
    float *const *out;
} Product;

/* A thread does share number `index` of `count` equal shares of the outputs. */
typedef struct {
    int index, count;
} Share;

INLINE int64_t share_start(Share share, int64_t size) { return size * share.index / share.count; }
INLINE int64_t share_stop(Share share, int64_t size) {
    return size * (share.index + 1) / share.count;
}

/* Add one vector of each row, from element `at`, to the tile's sums. `mask` picks the lanes. */
INLINE void dot_step(int bits, int height, int tokens, const uint8_t *const *rows, int64_t at,
                     Ints mask, const float *x, int64_t stride, int64_t length,
                     Floats sums[ROW_TILE][TOKEN_TILE]) {
    Ints loaded[ROW_TILE];
    UNROLL for (int r = 0; r < height; r++) loaded[r] = load(rows[r], at, bits);
    UNROLL for (int plane = 0; plane < plane_count(bits); plane++) {
        Floats levels[ROW_TILE];
        UNROLL for (int r = 0; r < height; r++)
            levels[r] = (Floats)((Ints)decode(loaded[r], plane, bits) & mask);
        UNROLL for (int t = 0; t < tokens; t++) {
            Floats inputs = load_once(x + t * stride + plane * length + at);
            UNROLL for (int r = 0; r < height; r++)
                sums[r][t] = multiply_add(bits, levels[r], inputs, sums[r][t]);
        }
    }
}

/* Take the dot products of `tokens` tokens with `height` rows from `start`, but not past `stop`. */
INLINE void dot_tile(int bits, int height, int tokens, const Product *product, int first_token,
                     int64_t start, int64_t stop) {
    int64_t length = row_length(product->size, bits), width = element_bytes(bits);
    int64_t stride = product->stride, row_bytes = length * width;
    const float *x = product->x + first_token * stride;
    const uint8_t *rows[ROW_TILE];
    Floats sums[ROW_TILE][TOKEN_TILE];
    UNROLL for (int r = 0; r < height; r++) {
        rows[r] = product->codes + smaller(start + r, stop - 1) * row_bytes;
        UNROLL for (int t = 0; t < tokens; t++) sums[r][t] = (Floats){0};
    }
    /* The processor does not foresee reads from several short rows at once, so ask for them. */
    const uint8_t *ahead = rows[0] + ROW_TILE * row_bytes + 4096;
    int64_t at = 0;
    for (; at + LANES <= length; at += LANES) {
        UNROLL for (int line = 0; line < height * LANES * width; line += 64)
            __builtin_prefetch(ahead + height * at * width + line, 0, 2);
        dot_step(bits, height, tokens, rows, at, ~(Ints){0}, x, stride, length, sums);
    }
    /* The last load overlaps the one before, so that it never reads past the matrix. */
    if (at < length)
        dot_step(bits, height, tokens, rows, length - LANES, last_lanes(length - at), x, stride,
                 length, sums);
    UNROLL for (int r = 0; r < height; r++) {
        if (start + r >= stop) continue;
        float scale = product->scales ? product->scales[start + r] : 1;
        UNROLL for (int t = 0; t < tokens; t++)
            product->out[first_token + t][start + r] += sum_of_lanes(sums[r][t]) * scale;
    }
}

/* Run ROW_TILE rows as one tile, or as two if its sums would take over half of the registers. */
INLINE void dot_tiles(int bits, int tokens, const Product *product, int first_token, int64_t start,
                      int64_t stop) {
    int height = 2 * ROW_TILE * tokens <= REGISTERS ? ROW_TILE : ROW_TILE / 2;
    for (int64_t row = start; row < smaller(start + ROW_TILE, stop); row += height)
        dot_tile(bits, height, tokens, product, first_token, row, stop);
}

__attribute__((noinline))
static void add_last_lanes(float *target, const float *change, int first) {
    for (int lane = first; lane < LANES; lane++) target[lane] += change[lane];
}

/* Sum up to RANK_TILE rows, each times a token's input, over elements `start` to `stop`. */
INLINE void sum_tile(int bits, int tokens, const Product *product, int first_token,
                     int64_t first_row, int64_t start, int64_t stop) {
    int64_t length = row_length(product->size, bits), width = element_bytes(bits);
    int64_t stride = product->stride, rows = smaller(product->rows - first_row, RANK_TILE);
    const uint8_t *codes = product->codes + first_row * length * width;
    const float *x = product->x + first_token * stride + first_row, *scales = product->scales;
    for (int64_t wanted = start; wanted < stop; wanted += LANES) {
        /* The last load overlaps the one before, so that it never reads past the matrix. */
        int64_t at = smaller(wanted, length - LANES);
        Floats sums[8][TOKEN_TILE];
        UNROLL for (int plane = 0; plane < plane_count(bits); plane++)
            UNROLL for (int t = 0; t < tokens; t++) sums[plane][t] = (Floats){0};
        UNROLL for (int line = 0; line < RANK_TILE * LANES * width; line += 64)
            __builtin_prefetch(codes + RANK_TILE * (length + wanted) * width + line, 0, 2);
        for (int64_t row = 0; row < rows; row++) {
            Ints loaded = load(codes + row * length * width, at, bits);
            UNROLL for (int plane = 0; plane < plane_count(bits); plane++)
                UNROLL for (int t = 0; t < tokens; t++) {
                    Floats input = x[t * stride + row] - (Floats){0}; /* in every lane */
                    Floats levels = decode(loaded, plane, bits);
                    sums[plane][t] = multiply_add(bits, levels, input, sums[plane][t]);
                }
        }
        UNROLL for (int plane = 0; plane < plane_count(bits); plane++)
            UNROLL for (int t = 0; t < tokens; t++) {
                Floats change = sums[plane][t] * *(const Floats *)(scales + plane * length + at);
                float *target = product->out[first_token + t] + plane * length + at;
                if (at == wanted) {
                    *(Floats *)target += change;
                } else {
                    /* The overlapped lanes may be another thread's. */
                    Floats copy = change;
                    add_last_lanes(target, (const float *)&copy, wanted - at);
                }
            }
    }
}

/* Call `tile` with a constant number of tokens, so that its sums can live in registers. */
#define WITH_CONSTANT_TOKENS(tokens, tile, bits, ...) \
    switch (tokens) {                                 \
        case 1: tile(bits, 1, __VA_ARGS__); break;    \
        case 2: tile(bits, 2, __VA_ARGS__); break;    \
        case 3: tile(bits, 3, __VA_ARGS__); break;    \
        default: tile(bits, TOKEN_TILE, __VA_ARGS__); \
    }

/* out += (x @ matrix.T) * scales, with one scale for each row, or none. */
INLINE void dot_rows_of(int bits, const Product *product, Share share) {
    int64_t stop = share_stop(share, product->rows);
    for (int64_t row = share_start(share, product->rows); row < stop; row += ROW_TILE)
        for (int t = 0; t < product->tokens; t += TOKEN_TILE)
            WITH_CONSTANT_TOKENS(product->tokens - t, dot_tiles, bits, product, t, row, stop)
}

/* out += (x @ matrix) * scales, with one scale for each column. */
INLINE void sum_rows_of(int bits, const Product *product, Share share) {
    int64_t vectors = (row_length(product->size, bits) + LANES - 1) / LANES;
    int64_t start = share_start(share, vectors) * LANES, stop = share_stop(share, vectors) * LANES;
    for (int64_t row = 0; row < product->rows; row += RANK_TILE)
        for (int t = 0; t < product->tokens; t += TOKEN_TILE)
            WITH_CONSTANT_TOKENS(product->tokens - t, sum_tile, bits, product, t, row, start, stop)
}

/* Compile a copy of each product for each number of bits, and list the copies by their bits. */
typedef void Multiply(const Product *product, Share share);
#define DEFINE(name, bits)                                           \
    static void name##_##bits(const Product *product, Share share) { \
        name##_of(bits, product, share);                             \
    }
#define LIST(name, bits) [bits] = name##_##bits,
#define FOR_EACH_BITS(action, name) \
    action(name, 1) action(name, 2) action(name, 4) action(name, BFLOAT16) action(name, FLOAT32)

FOR_EACH_BITS(DEFINE, dot_rows)
FOR_EACH_BITS(DEFINE, sum_rows)
/* Only the router's encoder has 8 bits. */
DEFINE(dot_rows, 8)
static Multiply *const dot_rows[] = {FOR_EACH_BITS(LIST, dot_rows) LIST(dot_rows, 8)};
static Multiply *const sum_rows[] = {FOR_EACH_BITS(LIST, sum_rows)};
#ifdef __AVX512BF16__
DEFINE(dot_rows, BFLOAT16_PAIRS)
#endif

/* ---- Conversions ---------------------------------------------------------------------------- */

typedef union {
    uint32_t bits;
    float value;
} FloatBits;

/* Copy `size` values, from number `start` onwards, into float32. */
static void widen(const void *values, int64_t start, int64_t size, int bits, float *restrict out) {
    if (bits == FLOAT32) {
        memcpy(out, (const float *)values + start, size * sizeof(float));
        return;
    }
    for (int64_t i = 0; i < size; i++)
        out[i] = (FloatBits){.bits = (uint32_t)((const uint16_t *)values)[start + i] << 16}.value;
}

/* Store `size` values at number `start` of `out`. Like torch, round to nearest, with ties even. */
static void narrow(const float *restrict values, int64_t size, int bits, void *out, int64_t start) {
    if (bits == FLOAT32) {
        memcpy((float *)out + start, values, size * sizeof(float));
        return;
    }
    for (int64_t i = 0; i < size; i++) {
        uint32_t exact = (FloatBits){.value = values[i]}.bits;
        uint32_t rounded = exact + 0x7fff + (exact >> 16 & 1);
        ((uint16_t *)out)[start + i] = values[i] != values[i] ? 0x7fc0 : rounded >> 16;
    }
}

static float SCALE_OF_EXPONENT[256];

__attribute__((constructor)) static void fill_scale_table(void) {
    for (int exponent = 0; exponent < 256; exponent++)
        SCALE_OF_EXPONENT[exponent] = exp2f(exponent / -8.0f);
}

/* Look up each exponent's scale. A permutation reads an exponent's low bits, and every 8 in the
   rest takes 1 from the float's own exponent, which starts at bit 23. */
static void read_exponents(const uint8_t *exponents, int64_t size, float *restrict out) {
    int64_t done = 0;
#if defined __AVX2__
    for (Floats first = *(const Floats *)SCALE_OF_EXPONENT; done + LANES <= size; done += LANES) {
        Ints codes = load_bytes(exponents + done);
#if defined __AVX512F__
        Ints bits = (Ints)_mm512_permutexvar_ps((__m512i)codes, (__m512)first);
#else
        Ints bits = (Ints)_mm256_permutevar8x32_ps((__m256)first, (__m256i)codes);
#endif
        *(Ints *)(out + done) = bits - ((codes & -LANES) << 20);
    }
#endif
    for (; done < size; done++) out[done] = SCALE_OF_EXPONENT[exponents[done]];
}

/* Write out `size` scales, and PADDING zeros after them. */
static void read_scales(Scales scales, int64_t size, float *restrict out) {
    if (scales.steps)
        memcpy(out, scales.steps, size * sizeof(float));
    else if (scales.exponents)
        read_exponents(scales.exponents, size, out);
    else
        for (int64_t i = 0; i < size; i++) out[i] = 1;
    memset(out + size, 0, PADDING * sizeof(float));
}

/* ---- A whole layer -------------------------------------------------------------------------- */

enum { CACHE_LINE_BYTES = 64, CACHE_LINE_FLOATS = 16, MOST_PREFETCHED = 8192 };

/* These are the arguments of apply_layer, and how it has divided the work and the memory. */
typedef struct {
    const Layer *layer;
    const void *x, *weight, *bias;
    void *y;
    const float *coefficients;
    int64_t y_stride, tokens, segment_length, bits;
    int threads_take_chunks;
    int64_t next_token;
    float *chunk_memory, *thread_memory;
    int64_t floats_per_chunk, floats_per_thread;
} Call;

/* One thread's view of up to CHUNK tokens from number `first` onwards. The threads that work on
   the chunk share `sums` and `components`, and each has its own copy of the rest. */
typedef struct {
    const Call *call;
    int64_t first;
    int tokens;
    Share share;
    float *sums[CHUNK]; /* [outputs + PADDING] for each token */
    float *components;  /* [rank] for each factored delta and each token that uses it */
    float *x;           /* [tokens, inputs + PADDING] */
    float *scaled_x;    /* the same, for the tokens of one expert */
    float *scales;      /* the input or output scales of one delta */
} Chunk;

/* The tokens of a chunk that use one expert. */
typedef struct {
    int tokens, positions[CHUNK];
    float coefficients[CHUNK], *sums[CHUNK];
} Group;

static void wait_for_other_threads(const Chunk *chunk) {
    if (chunk->share.count > 1) openmp.barrier();
}

static Group group_of(const Chunk *chunk, int expert) {
    const Call *call = chunk->call;
    Group group = {0};
    for (int t = 0; t < chunk->tokens; t++) {
        int64_t segment = (chunk->first + t) / call->segment_length;
        float coefficient = call->coefficients[segment * call->layer->experts + expert];
        if (coefficient == 0) continue;
        group.positions[group.tokens] = t;
        group.coefficients[group.tokens] = coefficient;
        group.sums[group.tokens] = chunk->sums[t];
        group.tokens++;
    }
    return group;
}

/* Fill scaled_x with the group's inputs, times their coefficients and the delta's input scales. */
static void scale_inputs(const Chunk *chunk, const Group *group, const Delta *delta) {
    int64_t inputs = chunk->call->layer->inputs, stride = inputs + PADDING;
    read_scales(delta->input, inputs, chunk->scales);
    for (int t = 0; t < group->tokens; t++) {
        const float *x = chunk->x + group->positions[t] * stride, *scales = chunk->scales;
        float *restrict scaled = chunk->scaled_x + t * stride, coefficient = group->coefficients[t];
        for (int64_t i = 0; i < stride; i++) scaled[i] = x[i] * scales[i] * coefficient;
    }
}

/* Read the inputs, and start this thread's sums from the bias, from zero or from y. */
static void start_sums(const Chunk *chunk) {
    const Call *call = chunk->call;
    int64_t inputs = call->layer->inputs, outputs = call->layer->outputs;
    int64_t start = share_start(chunk->share, outputs);
    int64_t size = share_stop(chunk->share, outputs) - start;
    for (int t = 0; t < chunk->tokens; t++) {
        int64_t token = chunk->first + t;
        float *x = chunk->x + t * (inputs + PADDING), *sums = chunk->sums[t];
        widen(call->x, token * inputs, inputs, call->bits, x);
        memset(x + inputs, 0, PADDING * sizeof(float));
        if (call->bias) widen(call->bias, start, size, call->bits, sums + start);
        else if (call->weight) memset(sums + start, 0, size * sizeof(float));
        else widen(call->y, token * call->y_stride + start, size, call->bits, sums + start);
        if (chunk->share.index == 0) memset(sums + outputs, 0, PADDING * sizeof(float));
    }
}

static void multiply_by_centre(const Chunk *chunk) {
    const Call *call = chunk->call;
    int64_t inputs = call->layer->inputs;
    Product product = {.codes = call->weight, .rows = call->layer->outputs, .size = inputs,
                       .x = chunk->x, .stride = inputs + PADDING, .tokens = chunk->tokens,
                       .out = chunk->sums};
#ifdef __AVX512BF16__
    if (call->bits == BFLOAT16 && inputs % 2 == 0 && inputs >= 2 * LANES) {
        product.size = product.stride = inputs / 2;
        product.x = (const float *)call->x + chunk->first * product.stride;
        dot_rows_BFLOAT16_PAIRS(&product, chunk->share);
        return;
    }
#endif
    dot_rows[call->bits](&product, chunk->share);
}

static void add_outliers(const Chunk *chunk, const Group *group, const Delta *delta) {
    int64_t inputs = chunk->call->layer->inputs, outputs = chunk->call->layer->outputs;
    int64_t start = share_start(chunk->share, outputs), stop = share_stop(chunk->share, outputs);
    for (int64_t outlier = 0; outlier < delta->outliers; outlier++) {
        int32_t place = delta->places[outlier], row = place / (int32_t)inputs;
        if (row < start || row >= stop) continue;
        const float *column = chunk->scaled_x + (place - row * inputs);
        for (int t = 0; t < group->tokens; t++)
            group->sums[t][row] += delta->corrections[outlier] * column[t * (inputs + PADDING)];
    }
}

/* Multiply by the matrices whose rows run along the inputs: first factors, and ordinary grids. */
static void multiply_along_inputs(const Chunk *chunk) {
    const Layer *layer = chunk->call->layer;
    float *next_components = chunk->components;
    for (int expert = 0; expert < layer->experts; expert++) {
        const Delta *delta = layer->deltas + expert;
        Group group = group_of(chunk, expert);
        if (!group.tokens || (!delta->rank && layer->transposed)) continue;
        scale_inputs(chunk, &group, delta);
        Product product = {.codes = delta->first, .rows = layer->outputs, .size = layer->inputs,
                           .x = chunk->scaled_x, .stride = layer->inputs + PADDING,
                           .tokens = group.tokens, .scales = delta->output.steps,
                           .out = group.sums};
        float *components[CHUNK];
        if (delta->rank) {
            int64_t start = share_start(chunk->share, delta->rank);
            int64_t stop = share_stop(chunk->share, delta->rank);
            for (int t = 0; t < group.tokens; t++, next_components += delta->rank) {
                components[t] = next_components;
                memset(components[t] + start, 0, (stop - start) * sizeof(float));
            }
            product.rows = delta->rank;
            product.scales = delta->strengths;
            product.out = components;
        }
        dot_rows[delta->bits](&product, chunk->share);
        add_outliers(chunk, &group, delta);
    }
}

/* Multiply by the matrices whose rows run along the outputs: second factors, transposed grids. */
static void multiply_along_outputs(const Chunk *chunk) {
    const Layer *layer = chunk->call->layer;
    const float *next_components = chunk->components;
    int64_t previous_bits = 0;
    for (int expert = 0; expert < layer->experts; expert++) {
        const Delta *delta = layer->deltas + expert;
        Group group = group_of(chunk, expert);
        if (!group.tokens || (!delta->rank && !layer->transposed)) continue;
        /* The components must be complete, and which outputs are a thread's depends on the bits. */
        if (delta->bits != previous_bits) wait_for_other_threads(chunk);
        previous_bits = delta->bits;
        Product product = {.codes = delta->second, .rows = delta->rank, .size = layer->outputs,
                           .x = next_components, .stride = delta->rank, .tokens = group.tokens,
                           .scales = chunk->scales, .out = group.sums};
        next_components += group.tokens * delta->rank;
        if (!delta->rank) {
            scale_inputs(chunk, &group, delta);
            product.codes = delta->first;
            product.rows = layer->inputs;
            product.x = chunk->scaled_x;
            product.stride = layer->inputs + PADDING;
        }
        read_scales(delta->output, layer->outputs, chunk->scales);
        sum_rows[delta->bits](&product, chunk->share);
    }
}

static void prefetch(const void *start, int64_t bytes) {
    for (int64_t at = 0; start && at < smaller(bytes, MOST_PREFETCHED); at += CACHE_LINE_BYTES)
        __builtin_prefetch((const char *)start + at, 0, 2);
}

/* Ask for the start of all of the deltas' arrays at once. They are many and short, so the wait for
   each one's first bytes would otherwise take longer than the rest of it. */
static void prefetch_deltas(const Layer *layer) {
    for (const Delta *delta = layer->deltas; delta < layer->deltas + layer->experts; delta++) {
        int64_t rows = delta->rank ? delta->rank : layer->outputs, bits = delta->bits;
        prefetch(delta->input.exponents, layer->inputs);
        prefetch(delta->first, rows * layer->inputs * bits / 8);
        prefetch(delta->strengths, delta->rank * sizeof(float));
        prefetch(delta->output.exponents, layer->outputs);
        prefetch(delta->second, delta->rank * layer->outputs * bits / 8);
    }
}

/* Compute one thread's share of the outputs for the chunk that starts at token `first`. */
static void run_chunk(const Call *call, int64_t first, int thread, Share share) {
    int64_t inputs = call->layer->inputs, outputs = call->layer->outputs;
    Chunk chunk = {call, first, smaller(call->tokens - first, CHUNK), share};
    /* Every chunk of a call is laid out alike, since a thread may be a chunk ahead of another. */
    int64_t most_tokens = smaller(call->tokens, CHUNK);
    float *shared = call->chunk_memory;
    if (call->threads_take_chunks) shared += thread * call->floats_per_chunk;
    for (int t = 0; t < chunk.tokens; t++) chunk.sums[t] = shared + t * (outputs + PADDING);
    chunk.components = shared + most_tokens * (outputs + PADDING);
    chunk.x = call->thread_memory + thread * call->floats_per_thread;
    chunk.scaled_x = chunk.x + most_tokens * (inputs + PADDING);
    chunk.scales = chunk.scaled_x + most_tokens * (inputs + PADDING);

    start_sums(&chunk);
    if (call->weight) multiply_by_centre(&chunk);
    multiply_along_inputs(&chunk);
    multiply_along_outputs(&chunk);
    wait_for_other_threads(&chunk);
    int64_t start = share_start(share, outputs), size = share_stop(share, outputs) - start;
    for (int t = 0; t < chunk.tokens; t++)
        narrow(chunk.sums[t] + start, size, call->bits, call->y,
               (first + t) * call->y_stride + start);
}

static void run_share_of_every_chunk(const Call *call, Share share) {
    for (int64_t first = 0; first < call->tokens; first += CHUNK)
        run_chunk(call, first, share.index, share);
}

static void run_thread(void *argument) {
    Call *call = argument;
    int thread = openmp.thread_number();
    if (!call->threads_take_chunks) {
        run_share_of_every_chunk(call, (Share){thread, openmp.thread_count()});
        return;
    }
    for (;;) {
        int64_t first = __atomic_fetch_add(&call->next_token, CHUNK, __ATOMIC_RELAXED);
        if (first >= call->tokens) return;
        run_chunk(call, first, thread, (Share){0, 1});
    }
}

/* Fewer multiplications than this take less time than waking the other threads. */
enum { LEAST_PARALLEL_WORK = 100000 };

/* Write x @ weight.T + bias + the deltas' products to y. Return 0, or 1 if memory ran out.

   x is [tokens, inputs], and y is [tokens, outputs], with its rows `y_stride` elements apart.
   `weight` or `bias` may be null, and if both are, the products are added to y. `bits` says if
   these four are BFLOAT16 or FLOAT32.
   `coefficients` is [segments, experts], and a segment is `segment_length` consecutive tokens. */
int apply_layer(const Layer *layer, const void *x, const void *weight, const void *bias, void *y,
                int64_t y_stride, int64_t tokens, const float *coefficients, int64_t segment_length,
                int64_t bits, int64_t threads) {
    int64_t inputs = layer->inputs, outputs = layer->outputs;
    int64_t ranks = 0, work_per_token = weight ? inputs * outputs : 0;
    for (int expert = 0; expert < layer->experts; expert++) {
        int64_t rank = layer->deltas[expert].rank;
        ranks += rank;
        work_per_token += rank ? rank * (inputs + outputs) : inputs * outputs;
    }
    if (!openmp.parallel || work_per_token * tokens < LEAST_PARALLEL_WORK) threads = 1;

    prefetch_deltas(layer);
    Call call = {layer, x, weight, bias, y, coefficients, y_stride, tokens, segment_length, bits};
    /* With tokens enough, each thread takes whole chunks and waits for no other. */
    call.threads_take_chunks = tokens >= 4 * CHUNK * threads;
    int64_t most_tokens = smaller(tokens, CHUNK);
    int64_t chunks_at_once = call.threads_take_chunks ? threads : 1;
    call.floats_per_chunk = round_up(most_tokens * (outputs + PADDING + ranks), CACHE_LINE_FLOATS);
    call.floats_per_thread =
        round_up((2 * most_tokens + 1) * (inputs + PADDING) + outputs, CACHE_LINE_FLOATS);
    int64_t floats = chunks_at_once * call.floats_per_chunk + threads * call.floats_per_thread;
    char *memory = malloc(floats * sizeof(float) + CACHE_LINE_BYTES);
    if (!memory) return 1;
    call.chunk_memory = (float *)(memory + -(uintptr_t)memory % CACHE_LINE_BYTES);
    call.thread_memory = call.chunk_memory + chunks_at_once * call.floats_per_chunk;

    if (threads > 1) openmp.parallel(run_thread, &call, threads, 0);
    else run_share_of_every_chunk(&call, (Share){0, 1});
    free(memory);
    return 0;
}

/* ---- Rows of an embedding ------------------------------------------------------------------- */

static float scale_at(Scales scales, int64_t at) {
    if (scales.steps) return scales.steps[at];
    return scales.exponents ? SCALE_OF_EXPONENT[scales.exponents[at]] : 1;
}

/* Return one value of a matrix whose rows hold `size` values. */
static float value_at(const uint8_t *codes, int bits, int64_t size, int64_t row, int64_t column) {
    int64_t length = row_length(size, bits);
    float value;
    if (bits >= BFLOAT16) {
        widen(codes, row * length + column, 1, bits, &value);
        return value;
    }
    int top = (1 << bits) - 1;
    return (codes[row * length + column % length] >> column / length * bits & top) - top / 2.0f;
}

/* Add to y [tokens, inputs] the rows `ids` of the deltas, whose matrices are [outputs, inputs].
   An id outside them adds nothing. The other arguments and the result are those of apply_layer. */
int add_rows(const Layer *layer, const int64_t *ids, void *y, int64_t tokens,
             const float *coefficients, int64_t segment_length, int64_t bits) {
    int64_t inputs = layer->inputs, stride = inputs + PADDING, most_rows = 1;
    for (int expert = 0; expert < layer->experts; expert++)
        if (layer->deltas[expert].rank > most_rows) most_rows = layer->deltas[expert].rank;
    float *sums = calloc(2 * stride + most_rows, sizeof(float));
    if (!sums) return 1;
    float *scales = sums + stride, *factors = scales + stride;
    for (int64_t token = 0; token < tokens; token++) {
        int64_t id = ids[token];
        if (id < 0 || id >= layer->outputs) continue;
        widen(y, token * inputs, inputs, bits, sums);
        for (int expert = 0; expert < layer->experts; expert++) {
            const Delta *delta = layer->deltas + expert;
            float scale = coefficients[token / segment_length * layer->experts + expert];
            if (scale == 0) continue;
            /* A grid has the row itself, and factors have it as a sum of their first matrix's. */
            Product product = {.codes = delta->first, .rows = delta->rank ? delta->rank : 1,
                               .size = inputs, .x = factors, .tokens = 1, .scales = scales,
                               .out = &sums};
            if (!delta->rank) product.codes += id * row_length(inputs, delta->bits);
            factors[0] = scale *= scale_at(delta->output, id);
            for (int64_t row = 0; row < delta->rank; row++)
                factors[row] = scale * (delta->strengths ? delta->strengths[row] : 1)
                             * value_at(delta->second, delta->bits, layer->outputs, row, id);
            read_scales(delta->input, inputs, scales);
            sum_rows[delta->bits](&product, (Share){0, 1});
        }
        narrow(sums, inputs, bits, y, token * inputs);
    }
    free(sums);
    return 0;
}

/* ---- Unpacking, for torch to multiply by ---------------------------------------------------- */

/* Write coefficient * row scale * level * column scale for a matrix of codes of up to 4 bits. */
static int unpack(int bits, const uint8_t *codes, int64_t rows, int64_t size,
                  const float *row_scales, Scales column_scales, float coefficient, int out_bits,
                  void *out) {
    float *scales = malloc(2 * (size + PADDING) * sizeof(float));
    if (!scales) return 1;
    float *restrict values = scales + size + PADDING;
    read_scales(column_scales, size, scales);
    int64_t length = row_length(size, bits);
    int top = (1 << bits) - 1;
    for (int64_t row = 0; row < rows; row++, codes += length) {
        float scale = coefficient * (row_scales ? row_scales[row] : 1);
        for (int plane = 0; plane < plane_count(bits); plane++)
            for (int64_t i = 0, column = plane * length; i < length; i++, column++) {
                float level = (codes[i] >> plane * bits & top) - top / 2.0f;
                values[column] = level * scales[column] * scale;
            }
        narrow(values, size, out_bits, out, row * size);
    }
    free(scales);
    return 0;
}

/* Write coefficient * delta, in `out_bits`, as its two factors or as its grid in `first`.
   Return 0, or 1 if memory ran out. */
int unpack_delta(const Layer *layer, int64_t expert, float coefficient, int64_t out_bits,
                 void *first, void *second) {
    const Delta *delta = layer->deltas + expert;
    int64_t bits = delta->bits, rank = delta->rank;
    int64_t inputs = layer->inputs, outputs = layer->outputs;
    if (rank)
        return unpack(bits, delta->first, rank, inputs, delta->strengths, delta->input, coefficient,
                      out_bits, first)
            || unpack(bits, delta->second, rank, outputs, NULL, delta->output, 1, out_bits, second);
    if (layer->transposed)
        return unpack(bits, delta->first, inputs, outputs, delta->input.steps, delta->output,
                      coefficient, out_bits, first);
    return unpack(bits, delta->first, outputs, inputs, delta->output.steps, delta->input,
                  coefficient, out_bits, first);
}
