/* read_files: reads ranges of ordinary files, one descriptor at a time, without the GIL. */
#include "kernel.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

typedef enum { UNUSUAL, ABSENT, READ } Outcome;

typedef struct {
    PyObject *path; /* bytes */
    long long start, stop;
    Outcome outcome;
    byte *data;
    size_t size;
    struct stat status;
} Request;

/* Owns memory from malloc. A bytes object would need the GIL for each file, or else a copy. */
typedef struct {
    PyObject_HEAD
    byte *data;
    size_t size;
} FileBytes;

static int lend_bytes(PyObject *self, Py_buffer *view, int flags)
{
    FileBytes *bytes = (FileBytes *)self;
    return PyBuffer_FillInfo(view, self, bytes->data, bytes->size, true, flags);
}

static void free_bytes(PyObject *self)
{
    free(((FileBytes *)self)->data);
    PyObject_Free(self);
}

PyTypeObject FileBytesType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "fsmount.store.codecs.native.FileBytes",
    .tp_basicsize = sizeof(FileBytes),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = free_bytes,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = lend_bytes},
};

static bool read_fully(int file, byte *out, size_t size, off_t start)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(file, out + done, size - done, start + done);
        if (count > 0)
            done += count;
        else if (count == 0 || errno != EINTR)
            return false;
    }
    return true;
}

static bool is_unchanged(int file, const struct stat *before)
{
    struct stat now;
    return fstat(file, &now) == 0 && now.st_size == before->st_size &&
           now.st_mtim.tv_sec == before->st_mtim.tv_sec &&
           now.st_mtim.tv_nsec == before->st_mtim.tv_nsec;
}

static bool read_range(int file, Request *request, long long limit)
{
    if (fstat(file, &request->status) < 0 || !S_ISREG(request->status.st_mode))
        return false;
    long long end = request->status.st_size;
    long long stop = request->stop < 0 ? end : MIN(request->stop, end);
    long long size = MAX(stop - request->start, 0);
    if (size > limit || !(request->data = malloc(MAX(size, 1))))
        return false;
    request->size = size;
    return read_fully(file, request->data, size, request->start) &&
           is_unchanged(file, &request->status);
}

static Outcome serve(Request *request, long long limit)
{
    int file = open(PyBytes_AS_STRING(request->path), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (file < 0)
        return errno == ENOENT || errno == ENOTDIR ? ABSENT : UNUSUAL;
    bool is_read = read_range(file, request, limit);
    close(file);
    return is_read ? READ : UNUSUAL;
}

static bool in_nanoseconds(struct timespec time, long long *result)
{
    return !__builtin_mul_overflow(time.tv_sec, 1000000000LL, result) &&
           !__builtin_add_overflow(*result, time.tv_nsec, result);
}

static PyObject *answer(Request *request)
{
    const struct stat *status = &request->status;
    long long mtime, ctime;
    if (request->outcome != READ)
        return PyBool_FromLong(request->outcome == UNUSUAL);
    if (!in_nanoseconds(status->st_mtim, &mtime) || !in_nanoseconds(status->st_ctim, &ctime))
        Py_RETURN_TRUE;
    FileBytes *bytes = PyObject_New(FileBytes, &FileBytesType);
    if (!bytes)
        return NULL;
    bytes->data = request->data;
    bytes->size = request->size;
    request->data = NULL;
    PyObject *view = PyMemoryView_FromObject((PyObject *)bytes);
    Py_DECREF(bytes);
    return Py_BuildValue("NKLLL", view, (unsigned long long)status->st_ino, mtime, ctime,
                         (long long)status->st_size);
}

static bool parse_request(PyObject *item, Request *request)
{
    if (!PyArg_Parse(item, "(O&LL):request", PyUnicode_FSConverter, &request->path, &request->start,
                     &request->stop))
        return false;
    return (request->start >= 0 && request->stop >= -1) || bad_argument("a range is negative");
}

static PyObject *serve_all(PyObject *items, Request *requests, long long limit)
{
    Py_ssize_t count = PyTuple_GET_SIZE(items);
    for (Py_ssize_t at = 0; at < count; at++)
        if (!parse_request(PyTuple_GET_ITEM(items, at), &requests[at]))
            return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t at = 0; at < count; at++)
        requests[at].outcome = serve(&requests[at], limit);
    Py_END_ALLOW_THREADS
    PyObject *answers = PyList_New(count);
    for (Py_ssize_t at = 0; answers && at < count; at++) {
        PyObject *one = answer(&requests[at]);
        if (one)
            PyList_SET_ITEM(answers, at, one);
        else
            Py_CLEAR(answers);
    }
    return answers;
}

PyObject *read_files(PyObject *Py_UNUSED(module), PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"requests", "limit", NULL};
    PyObject *sequence, *items;
    long long limit;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OL:read_files", names, &sequence, &limit) ||
        !(items = PySequence_Tuple(sequence)))
        return NULL;
    Request *requests = PyMem_Calloc(PyTuple_GET_SIZE(items), sizeof(Request));
    PyObject *answers = requests ? serve_all(items, requests, limit) : PyErr_NoMemory();
    for (Py_ssize_t at = 0; requests && at < PyTuple_GET_SIZE(items); at++) {
        Py_XDECREF(requests[at].path);
        free(requests[at].data);
    }
    PyMem_Free(requests);
    Py_DECREF(items);
    return answers;
}
