/* saturate: casts to integers in one pass, with every edge decided. */
#include "kernel.h"

#include <tgmath.h>

typedef void Cast(const void *values, void *out, size_t count);

#define IS_SIGNED(type) ((type)-1 < 1)
#define GREATEST(type) (UINT64_MAX >> (64 - 8 * sizeof(type) + IS_SIGNED(type)))
#define LEAST(type) (IS_SIGNED(type) ? -(int64_t)GREATEST(type) - 1 : 0)

/* Clamping in the source's type, to the range that both types share, lets the loop be vectorised. */
#define FROM_INTEGER(From, To)                                                                     \
    const From low = MAX(LEAST(From), LEAST(To)), high = MIN(GREATEST(From), GREATEST(To));        \
    for (size_t at = 0; at < count; at++) {                                                        \
        From raised = MAX(from[at], low);                                                          \
        to[at] = (To)MIN(raised, high);                                                            \
    }

/* A float may not hold the greatest integer, but it does hold the power of two above it. */
#define FROM_FLOAT(From, To)                                                                       \
    const From low = LEAST(To), beyond = 2 * (From)(GREATEST(To) / 2 + 1);                         \
    for (size_t at = 0; at < count; at++) {                                                        \
        From rounded = rint(from[at]);                                                             \
        From fitting = rounded < beyond ? MAX(rounded, low) : 0;                                   \
        to[at] = rounded >= beyond ? (To)GREATEST(To) : (To)fitting;                               \
    }

#define DEFINE(LOOP, source, From, target, To)                                                     \
    WIDEST_VECTORS static void source##_to_##target(const void *values, void *out, size_t count)   \
    {                                                                                              \
        const From *from = values;                                                                 \
        To *to = out;                                                                              \
        LOOP(From, To)                                                                             \
    }
#define LIST(LOOP, source, From, target, To) [source][target] = source##_to_##target,

/* As EACH_INTEGER, which cannot be expanded inside itself. */
#define EACH_TARGET(DO, ...)                                                                       \
    DO(__VA_ARGS__, U8, uint8_t) DO(__VA_ARGS__, U16, uint16_t)                                    \
    DO(__VA_ARGS__, U32, uint32_t) DO(__VA_ARGS__, U64, uint64_t)                                  \
    DO(__VA_ARGS__, I8, int8_t) DO(__VA_ARGS__, I16, int16_t)                                      \
    DO(__VA_ARGS__, I32, int32_t) DO(__VA_ARGS__, I64, int64_t)

EACH_INTEGER(EACH_TARGET, DEFINE, FROM_INTEGER)
EACH_FLOAT(EACH_TARGET, DEFINE, FROM_FLOAT)

static Cast *const casts[NUMBERS][NUMBERS] = {
    EACH_INTEGER(EACH_TARGET, LIST, _) EACH_FLOAT(EACH_TARGET, LIST, _)};

static bool cast(PyObject *values, PyObject *out, Py_buffer *from, Py_buffer *to)
{
    Number source, target;
    if (!get_numbers(values, 0, from, &source) || !get_numbers(out, PyBUF_WRITABLE, to, &target))
        return false;
    Py_ssize_t count = from->len / from->itemsize;
    if (!casts[source][target] || to->len / to->itemsize != count)
        return bad_argument("out must be as many integers as there are values");
    Py_BEGIN_ALLOW_THREADS
    casts[source][target](from->buf, to->buf, count);
    Py_END_ALLOW_THREADS
    return true;
}

PyObject *saturate(PyObject *Py_UNUSED(module), PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"values", "out", NULL};
    PyObject *values, *out;
    Py_buffer from = {0}, to = {0};
    bool is_done =
        PyArg_ParseTupleAndKeywords(arguments, keywords, "OO:saturate", names, &values, &out) &&
        cast(values, out, &from, &to);
    PyBuffer_Release(&from);
    PyBuffer_Release(&to);
    return is_done ? Py_NewRef(Py_None) : NULL;
}
