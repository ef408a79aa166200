/* What the files of fsmount.store.codecs.native share. native.pyi describes the module.
 *
 * Only functions that take or give a PyObject need the GIL. Stored bytes are never trusted.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "fsmount needs a little-endian machine"
#endif

#define MOST_AXES 32
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* A function that is compiled anew for each set of constants that it is called with. */
#define SPECIALISED static inline __attribute__((always_inline))

/* A function that is also compiled for AVX2. glibc picks the version when it loads the module. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

typedef uint8_t byte;

typedef struct {
    const byte *start;
    size_t size;
} Bytes;

/* The positions start, start + step and so on along one axis. */
typedef struct {
    Py_ssize_t start, step, count;
} Range;

static inline uint32_t load_u32(const byte *at)
{
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

/* arguments.c */

typedef enum { U8, U16, U32, U64, I8, I16, I32, I64, F32, F64, LONG_DOUBLE, NUMBERS } Number;

/* Expands DO(..., number, type) for each. */
#define EACH_INTEGER(DO, ...)                                                                      \
    DO(__VA_ARGS__, U8, uint8_t) DO(__VA_ARGS__, U16, uint16_t)                                    \
    DO(__VA_ARGS__, U32, uint32_t) DO(__VA_ARGS__, U64, uint64_t)                                  \
    DO(__VA_ARGS__, I8, int8_t) DO(__VA_ARGS__, I16, int16_t)                                      \
    DO(__VA_ARGS__, I32, int32_t) DO(__VA_ARGS__, I64, int64_t)
#define EACH_FLOAT(DO, ...)                                                                        \
    DO(__VA_ARGS__, F32, float) DO(__VA_ARGS__, F64, double) DO(__VA_ARGS__, LONG_DOUBLE, long double)

/* These raise, and are always false. */
bool bad_argument(const char *message);
bool bad_type(const char *message);
/* Of a C-order array. The caller releases `view`, also after a failure. */
bool get_numbers(PyObject *array, int flags, Py_buffer *view, Number *number);

/* reason.c: why some data is damaged. */

typedef struct {
    char text[96];
} Reason;

/* Always false, so that a decoder can `return refuse(...)`. */
bool refuse(Reason *reason, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* decompress.c */

typedef enum { RAW, BLOSC, ZSTD, GZIP } Compressor;

typedef struct {
    Compressor compressor;
    struct ZSTD_DCtx_s *zstd;
    struct libdeflate_decompressor *deflate;
} Decompressor;

/* False if memory has run out. */
bool open_decompressor(Decompressor *self, Compressor compressor);
void close_decompressor(Decompressor *self);
/* Writes at most `room` bytes, and sets `size` to their number. */
bool decompress(Decompressor *self, Bytes data, byte *out, size_t room, size_t *size, Reason *why);

/* scatter.c */

typedef struct {
    Py_ssize_t count, from_stride, to_stride;
} Loop;

/* A copy between two strided boxes, as loops around a move of `run` bytes. The outermost is first. */
typedef struct {
    int depth;
    size_t run;
    Loop loops[MOST_AXES];
    bool bypasses_cache;
} Copy;

/* Orders the loops as the target lies in memory, and joins those that can be one. */
void simplify_copy(Copy *copy);
/* Has the copy use `stream`, if every run is whole lines of the cache. */
void try_bypassing_cache(Copy *copy, const byte *to);
bool is_same_copy(const Copy *one, const Copy *other);
/* Copies from several sources at once. The runs of each land just after those of the one before. */
void scatter(const Copy *copy, const byte *const *sources, int count, byte *to);
void swap_bytes(byte *data, size_t size, size_t width);
/* `from` has the first byte of every element, then the second of every element, and so on. */
void unshuffle(const byte *from, byte *to, size_t size, size_t width);

/* segmentation.c */

typedef struct {
    const Py_ssize_t *shape; /* c, z, y, x */
    const Py_ssize_t *block; /* z, y, x */
    const Range *within;
    byte *to;
    const Py_ssize_t *to_strides;
    size_t item_size, swap;
    bool may_bypass_cache;
} Labels;

bool decode_segmentation(Bytes data, const Labels *labels, Reason *why);

/* The module's functions, each in the file of its name. */

typedef PyObject *Function(PyObject *module, PyObject *arguments, PyObject *keywords);
Function bin_means, decode_many, decode_pngs, find_modes, read_files, saturate;
extern PyTypeObject FileBytesType;
