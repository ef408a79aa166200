/* The three walks through a page in which each step depends on the one before, so that NumPy
 * cannot do them. Each takes what lies wholly within `data`, and says how far it got. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#define PACKED (-1)
#define GROUP 8

static uint64_t little_endian(const uint8_t *bytes, size_t count) {
    uint64_t value = 0;
    for (size_t i = 0; i < count; i++) value |= (uint64_t)bytes[i] << (8 * i);
    return value;
}

/* https://github.com/google/snappy/blob/main/format_description.txt */
static PyObject *snappy_elements(PyObject *module, PyObject *arguments) {
    Py_buffer data;
    unsigned long long enough, consumed = 0, produced = 0;
    if (!PyArg_ParseTuple(arguments, "y*K", &data, &enough)) return NULL;
    const uint8_t *bytes = data.buf;
    const uint64_t size = data.len;
    Py_BEGIN_ALLOW_THREADS
    while (consumed < size && produced < enough) {
        const uint8_t tag = bytes[consumed], kind = tag & 3;
        uint64_t length = (tag >> 2) + 1, stored;
        if (kind == 0) {
            const uint64_t extra = length > 60 ? length - 60 : 0;
            if (consumed + 1 + extra > size) break;
            if (extra) length = little_endian(bytes + consumed + 1, extra) + 1;
            stored = 1 + extra + length;
        } else {
            if (kind == 1) length = ((tag >> 2) & 7) + 4;
            stored = kind == 3 ? 5 : kind + 1;
        }
        if (stored > size - consumed) break;
        consumed += stored;
        produced += length;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    return Py_BuildValue("KK", consumed, produced);
}

static PyObject *byte_array_ends(PyObject *module, PyObject *arguments) {
    Py_buffer data, ends;
    if (!PyArg_ParseTuple(arguments, "y*w*", &data, &ends)) return NULL;
    const uint8_t *bytes = data.buf;
    const uint64_t size = data.len;
    uint64_t end = 0;
    size_t count = 0;
    while (count < ends.len / sizeof end && size - end >= 4) {
        end += 4 + little_endian(bytes + end, 4);
        if (end > size) break;
        memcpy((char *)ends.buf + sizeof end * count++, &end, sizeof end);
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&ends);
    return PyLong_FromSize_t(count);
}

typedef struct {
    const uint8_t *bytes;
    size_t size, consumed, width;
    unsigned long long left; /* of the current run: repeats, or groups if it is packed */
    long long value;         /* what it repeats, or PACKED */
} Runs;

static int start_run(Runs *runs) {
    size_t at = runs->consumed;
    uint64_t header = 0;
    for (unsigned shift = 0;; shift += 7) {
        if (at == runs->size || shift > 63) return 0;
        header |= (uint64_t)(runs->bytes[at] & 127) << shift;
        if (runs->bytes[at++] < 128) break;
    }
    const size_t value_bytes = header & 1 ? 0 : (runs->width + 7) / 8;
    if (value_bytes > runs->size - at) return 0;
    runs->value = header & 1 ? PACKED : (long long)little_endian(runs->bytes + at, value_bytes);
    runs->left = header >> 1;
    runs->consumed = at + value_bytes;
    return 1;
}

static void unpack_group(const uint8_t *bytes, size_t width, char *target) {
    uint64_t bits = 0;
    size_t held = 0;
    for (size_t i = 0; i < GROUP; i++) {
        for (; held < width; held += 8) bits |= (uint64_t)*bytes++ << held;
        const uint32_t value = bits & ((UINT64_C(1) << width) - 1);
        memcpy(target + sizeof value * i, &value, sizeof value);
        bits >>= width;
        held -= width;
    }
}

/* The "RLE/bit-packing hybrid" of https://github.com/apache/parquet-format, Encodings.md */
static PyObject *decode_runs(PyObject *module, PyObject *arguments) {
    Py_buffer data, target;
    unsigned char width;
    Runs runs = {0};
    if (!PyArg_ParseTuple(arguments, "y*bw*KL", &data, &width, &target, &runs.left, &runs.value))
        return NULL;
    runs.bytes = data.buf, runs.size = data.len, runs.width = width;
    const size_t room = width <= 32 ? target.len / sizeof(uint32_t) : 0;
    size_t produced = 0;
    Py_BEGIN_ALLOW_THREADS
    while (room - produced >= GROUP) {
        char *next = (char *)target.buf + sizeof(uint32_t) * produced;
        if (!runs.left) {
            if (!start_run(&runs)) break;
        } else if (runs.value == PACKED) {
            if (runs.width > runs.size - runs.consumed) break;
            unpack_group(runs.bytes + runs.consumed, runs.width, next);
            runs.consumed += runs.width, runs.left--, produced += GROUP;
        } else {
            const uint32_t value = runs.value;
            const size_t count = runs.left < room - produced ? runs.left : room - produced;
            for (size_t i = 0; i < count; i++) memcpy(next + sizeof value * i, &value, sizeof value);
            runs.left -= count, produced += count;
        }
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    PyBuffer_Release(&target);
    return Py_BuildValue("nnKL", (Py_ssize_t)runs.consumed, (Py_ssize_t)produced, runs.left,
                         runs.value);
}

static PyMethodDef functions[] = {
    {"snappy_elements", snappy_elements, METH_VARARGS, NULL},
    {"byte_array_ends", byte_array_ends, METH_VARARGS, NULL},
    {"decode_runs", decode_runs, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_scan", .m_methods = functions};

PyMODINIT_FUNC PyInit__scan(void) { return PyModuleDef_Init(&definition); }
