/* bin_means: the mean of each block, in one pass over the values.
 *
 * The lines under a stretch of blocks are summed into one, which is then summed along its length.
 * Floats are so added along the first axis first, each axis from first to last, as reducers.py
 * adds them. Sums of integers are exact.
 */
#include "kernel.h"

#include <math.h>

#define STRETCH_VALUES 2048 /* so that the sums stay in the CPU's first cache */
#define MOST_CHANNELS 8
/* Up to here, float64 has the bits to tell a tie from a near miss in a mean of 32-bit integers. */
#define MOST_BLOCK_VALUES (1 << 19)
#define MOST_IN_INT32 (1 << 15)

typedef struct {
    /* Adds `lines` lines, `stride` bytes apart. If `is_first`, the sums start from nothing. */
    void (*add_lines)(void *sums, const byte *line, Py_ssize_t stride, size_t lines, size_t length,
                      bool is_first);
    /* Of `blocks` blocks, each `factor` positions long, in a line of sums. */
    void (*write_means)(const void *sums, void *out, size_t blocks, size_t factor, size_t channels,
                        double count);
} Arithmetic;

#define MEANS(Type, Sum, ROUND, factor, channels)                                                  \
    for (size_t block = 0; block < blocks; block++)                                                \
        for (size_t channel = 0; channel < channels; channel++) {                                  \
            const Sum *first = (const Sum *)sums + block * factor * channels + channel;            \
            Sum sum = *first;                                                                      \
            for (size_t at = 1; at < factor; at++)                                                 \
                sum += first[at * channels];                                                       \
            ((Type *)out)[block * channels + channel] = (Type)ROUND(sum / count);                  \
        }

#define ARITHMETIC(name, Type, Sum, ROUND)                                                         \
    WIDEST_VECTORS static void add_##name(void *into, const byte *line, Py_ssize_t stride,         \
                                          size_t lines, size_t length, bool is_first)              \
    {                                                                                              \
        Sum *restrict sums = into;                                                                 \
        for (; lines; lines--, line += stride, is_first = false) {                                 \
            const Type *values = (const Type *)line;                                               \
            for (size_t at = 0; at < length; at++)                                                 \
                sums[at] = is_first ? (Sum)values[at] : sums[at] + (Sum)values[at];                \
        }                                                                                          \
    }                                                                                              \
    WIDEST_VECTORS static void means_##name(const void *restrict sums, void *restrict out,         \
                                            size_t blocks, size_t factor, size_t channels,         \
                                            double count)                                          \
    {                                                                                              \
        if (channels == 1 && factor == 1) {                                                        \
            MEANS(Type, Sum, ROUND, 1, 1)                                                          \
        } else if (channels == 1 && factor == 2) {                                                 \
            MEANS(Type, Sum, ROUND, 2, 1)                                                          \
        } else {                                                                                   \
            MEANS(Type, Sum, ROUND, factor, channels)                                              \
        }                                                                                          \
    }                                                                                              \
    static const Arithmetic name = {add_##name, means_##name};

ARITHMETIC(short_u8, uint8_t, int32_t, rint)
ARITHMETIC(short_i8, int8_t, int32_t, rint)
ARITHMETIC(short_u16, uint16_t, int32_t, rint)
ARITHMETIC(short_i16, int16_t, int32_t, rint)
ARITHMETIC(long_u8, uint8_t, double, rint)
ARITHMETIC(long_i8, int8_t, double, rint)
ARITHMETIC(long_u16, uint16_t, double, rint)
ARITHMETIC(long_i16, int16_t, double, rint)
ARITHMETIC(long_u32, uint32_t, double, rint)
ARITHMETIC(long_i32, int32_t, double, rint)
ARITHMETIC(long_f32, float, double, +)
ARITHMETIC(long_f64, double, double, +)

static const Arithmetic *const short_sums[NUMBERS] = {
    [U8] = &short_u8, [I8] = &short_i8, [U16] = &short_u16, [I16] = &short_i16};
static const Arithmetic *const long_sums[NUMBERS] = {
    [U8] = &long_u8,   [I8] = &long_i8,   [U16] = &long_u16, [I16] = &long_i16,
    [U32] = &long_u32, [I32] = &long_i32, [F32] = &long_f32, [F64] = &long_f64};

typedef struct {
    Py_buffer values, out;
    Py_ssize_t factors[MOST_AXES];
    const Arithmetic *arithmetic;
    bool keeps_order;
    int line_axis;   /* the last, unless that is a few channels */
    size_t channels; /* values at each position of a line */
    size_t stretch;  /* positions of a line that are summed at once: whole blocks */
    double *sums;    /* a stretch for each axis up to the line's */
    /* Of the blocks in hand, the axes before the line's on which they have several positions. */
    int depth;
    struct { Py_ssize_t extent, stride; } across[MOST_AXES];
} Binning;

/* Sums the lines across the first `depth` of those axes. */
static void sum_lines(const Binning *self, int depth, const byte *line, size_t length, double *sums,
                      bool is_first)
{
    Py_ssize_t extent = depth ? self->across[depth - 1].extent : 1;
    Py_ssize_t stride = depth ? self->across[depth - 1].stride : 0;
    if (depth <= 1) {
        self->arithmetic->add_lines(sums, line, stride, extent, length, is_first);
        return;
    }
    double *partial = self->sums + (depth - 1) * self->stretch * self->channels;
    for (Py_ssize_t at = 0; at < extent; at++) {
        if (at && self->keeps_order) {
            sum_lines(self, depth - 1, line + at * stride, length, partial, true);
            add_long_f64(sums, (const byte *)partial, 0, 1, length, false);
        } else {
            sum_lines(self, depth - 1, line + at * stride, length, sums, is_first && !at);
        }
    }
}

static void bin_line(const Binning *self, const byte *line, byte *out, double lines)
{
    size_t size = self->values.shape[self->line_axis], factor = self->factors[self->line_axis];
    size_t channels = self->channels, position_size = channels * self->values.itemsize;
    for (size_t start = 0; start < size; start += self->stretch) {
        size_t length = MIN(self->stretch, size - start), rest = length % factor;
        size_t whole = length - rest;
        const byte *from = line + start * position_size;
        byte *to = out + start / factor * position_size;
        sum_lines(self, self->depth, from, whole * channels, self->sums, true);
        self->arithmetic->write_means(self->sums, to, whole / factor, factor, channels,
                                      lines * factor);
        if (rest) {
            sum_lines(self, self->depth, from + whole * position_size, rest * channels, self->sums,
                      true);
            self->arithmetic->write_means(self->sums, to + whole / factor * position_size, 1, rest,
                                          channels, lines * rest);
        }
    }
}

static void bin_from(int axis, Binning *self, const byte *values, byte *out, double lines)
{
    if (axis == self->line_axis) {
        bin_line(self, values, out, lines);
        return;
    }
    Py_ssize_t size = self->values.shape[axis], factor = self->factors[axis];
    Py_ssize_t stride = self->values.strides[axis];
    int depth = self->depth;
    for (Py_ssize_t start = 0; start < size; start += factor) {
        Py_ssize_t extent = MIN(factor, size - start);
        self->across[depth].extent = extent;
        self->across[depth].stride = stride;
        self->depth = depth + (extent > 1);
        bin_from(axis + 1, self, values + start * stride,
                 out + start / factor * self->out.strides[axis], lines * extent);
    }
}

/* Gives the number of values in a block, or 0 after an error. */
static Py_ssize_t parse_factors(Binning *self, PyObject *factors)
{
    int rank = self->values.ndim;
    if (rank < 1 || rank > MOST_AXES || self->out.ndim != rank || PyTuple_GET_SIZE(factors) != rank)
        return bad_argument("the values, the factors and out must have one rank, of 1 to 32");
    Py_ssize_t block = 1;
    for (int axis = 0; axis < rank; axis++) {
        Py_ssize_t size = self->values.shape[axis];
        Py_ssize_t factor = PyNumber_AsSsize_t(PyTuple_GET_ITEM(factors, axis), NULL);
        if (factor == -1 && PyErr_Occurred())
            return 0;
        if (factor < 1 || !size || self->out.shape[axis] != (size - 1) / factor + 1)
            return bad_argument("out must have an element for each block, and not be empty");
        self->factors[axis] = MIN(factor, size);
        block *= self->factors[axis];
    }
    return block;
}

static PyObject *bin(Binning *self, PyObject *values, PyObject *factors, PyObject *out)
{
    Number number, out_number;
    Py_ssize_t block;
    if (!get_numbers(values, 0, &self->values, &number) ||
        !get_numbers(out, PyBUF_WRITABLE, &self->out, &out_number) ||
        !(number == out_number || bad_type("out must have the type of the values")) ||
        !(block = parse_factors(self, factors)))
        return NULL;
    if (!long_sums[number] || block > MOST_BLOCK_VALUES)
        Py_RETURN_FALSE;
    bool is_short = short_sums[number] && block <= MOST_IN_INT32;
    self->arithmetic = (is_short ? short_sums : long_sums)[number];
    self->keeps_order = number == F32 || number == F64;

    int last = self->values.ndim - 1;
    bool has_channels = last && self->factors[last] == 1 && self->values.shape[last] <= MOST_CHANNELS;
    self->line_axis = last - has_channels;
    self->channels = has_channels ? self->values.shape[last] : 1;
    size_t factor = self->factors[self->line_axis];
    self->stretch = MAX(STRETCH_VALUES / self->channels / factor, 1) * factor;
    self->sums = malloc((self->line_axis + 1) * self->stretch * self->channels * sizeof(double));
    if (!self->sums)
        return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    bin_from(0, self, self->values.buf, self->out.buf, 1);
    Py_END_ALLOW_THREADS
    Py_RETURN_TRUE;
}

PyObject *bin_means(PyObject *Py_UNUSED(module), PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"values", "factors", "out", NULL};
    PyObject *values, *factors, *out;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OO!O:bin_means", names, &values,
                                     &PyTuple_Type, &factors, &out))
        return NULL;
    Binning binning = {.depth = 0};
    PyObject *result = bin(&binning, values, factors, out);
    PyBuffer_Release(&binning.values);
    PyBuffer_Release(&binning.out);
    free(binning.sums);
    return result;
}
