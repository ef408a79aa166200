/* find_modes: the commonest value of each sorted row. */
#include "kernel.h"

typedef void Finder(const void *row, int64_t count, void *mode);

/* The first longest run wins, so a tie goes to the smallest value. */
#define DEFINE(_, number, Type)                                                                    \
    static void mode_of_##number(const void *row, int64_t count, void *mode)                       \
    {                                                                                              \
        const Type *values = row;                                                                  \
        int64_t best = 0, longest = 0, length = 0;                                                 \
        for (int64_t at = 1; at < count; at++) {                                                   \
            length = values[at] == values[at - 1] ? length + 1 : 0;                                \
            best = length > longest ? at : best;                                                   \
            longest = MAX(length, longest);                                                        \
        }                                                                                          \
        *(Type *)mode = values[best];                                                              \
    }
#define LIST(_, number, Type) [number] = mode_of_##number,

EACH_INTEGER(DEFINE, _)
EACH_FLOAT(DEFINE, _)

static Finder *const finders[NUMBERS] = {EACH_INTEGER(LIST, _) EACH_FLOAT(LIST, _)};

enum { ROWS, COUNTS, OUT, ARRAYS };

static bool find(PyObject *const *arrays, Py_buffer *views)
{
    Number numbers[ARRAYS];
    for (int at = 0; at < ARRAYS; at++)
        if (!get_numbers(arrays[at], at == OUT ? PyBUF_WRITABLE : 0, &views[at], &numbers[at]))
            return false;
    if (views[ROWS].ndim != 2 || !views[ROWS].shape[1])
        return bad_argument("the rows must have two axes, and not be empty");
    Py_ssize_t height = views[ROWS].shape[0], width = views[ROWS].shape[1];
    Py_ssize_t item_size = views[ROWS].itemsize;
    if (numbers[COUNTS] != I64 || views[COUNTS].len / 8 != height ||
        numbers[OUT] != numbers[ROWS] || views[OUT].len / item_size != height)
        return bad_argument("each row needs a count in int64, and a place of its type in out");
    const int64_t *counts = views[COUNTS].buf;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; row < height; row++)
        finders[numbers[ROWS]]((byte *)views[ROWS].buf + row * width * item_size,
                               MIN(counts[row], width), (byte *)views[OUT].buf + row * item_size);
    Py_END_ALLOW_THREADS
    return true;
}

PyObject *find_modes(PyObject *Py_UNUSED(module), PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"rows", "counts", "out", NULL};
    PyObject *arrays[ARRAYS];
    Py_buffer views[ARRAYS] = {0};
    bool is_done = PyArg_ParseTupleAndKeywords(arguments, keywords, "OOO:find_modes", names,
                                               &arrays[ROWS], &arrays[COUNTS], &arrays[OUT]) &&
                   find(arrays, views);
    for (int at = 0; at < ARRAYS; at++)
        PyBuffer_Release(&views[at]);
    return is_done ? Py_NewRef(Py_None) : NULL;
}
