/* decode_many: checks a batch's arguments, and then decodes it without the GIL. */
#include "stream.h"

/* Neighbours are scattered together, so that the target is written in longer runs. They wait in
 * the scratch buffer, which should stay in the CPU's cache. */
#define MOST_NEIGHBOURS 32
#define NEIGHBOURS_BYTES (1 << 20)
#define MOST_BLOCK_VOXELS (1LL << 32)

typedef struct {
    Py_buffer data;
    Py_ssize_t *shape;
    Range *within;
    size_t size; /* of the whole decoded chunk */
    byte *to;    /* NULL if nothing is wanted */
    Reason damage;
} Piece;

typedef struct {
    Decompressor decompressor;
    Py_ssize_t swap, limit;
    bool is_segmentation, is_shuffled;
    Py_ssize_t block[3];
    Py_buffer target;
    Piece *pieces;
    Py_ssize_t count;
    Py_ssize_t *shapes;
    Range *ranges;
    byte *scratch;
    size_t scratch_size;
    byte *shuffled; /* room for one chunk */
} Batch;

/* Decoded chunks that wait to be scattered. */
typedef struct {
    Copy copy;
    const byte *sources[MOST_NEIGHBOURS];
    int count;
    byte *to;
    size_t scratch_used;
} Neighbours;

static void flush(Neighbours *waiting)
{
    if (waiting->count)
        scatter(&waiting->copy, waiting->sources, waiting->count, waiting->to);
    waiting->count = 0;
    waiting->scratch_used = 0;
}

static bool is_next(const Neighbours *waiting, const Copy *copy, const byte *to)
{
    return waiting->count && waiting->count < MOST_NEIGHBOURS &&
           to == waiting->to + waiting->count * copy->run && is_same_copy(copy, &waiting->copy);
}

/* Gives the offset in the chunk of the first element that is wanted. */
static size_t plan_copy(const Batch *batch, const Piece *piece, Copy *copy)
{
    Py_ssize_t stride = batch->target.itemsize, offset = 0;
    copy->depth = batch->target.ndim;
    copy->run = stride;
    for (int axis = copy->depth - 1; axis >= 0; axis--) {
        Range range = piece->within[axis];
        copy->loops[axis] = (Loop){range.count, range.step * stride, batch->target.strides[axis]};
        offset += range.start * stride;
        stride *= piece->shape[axis];
    }
    simplify_copy(copy);
    copy->bypasses_cache = false;
    if (batch->target.len >= UNCACHED_TARGET_BYTES)
        try_bypassing_cache(copy, piece->to);
    return offset;
}

static Bytes data_of(const Piece *piece)
{
    return (Bytes){piece->data.buf, piece->data.len};
}

static bool has_size(Piece *piece, size_t size)
{
    return size == piece->size ||
           refuse(&piece->damage, "it decodes to %zu bytes, not %zu", size, piece->size);
}

static bool decode_whole(Batch *batch, Piece *piece, byte *out)
{
    size_t size;
    byte *to = batch->is_shuffled ? batch->shuffled : out;
    if (!decompress(&batch->decompressor, data_of(piece), to, piece->size, &size, &piece->damage) ||
        !has_size(piece, size))
        return false;
    if (batch->is_shuffled)
        unshuffle(to, out, size, batch->target.itemsize);
    swap_bytes(out, size, batch->swap);
    return true;
}

static bool is_ready_as_stored(const Batch *batch)
{
    return batch->decompressor.compressor == RAW && !batch->is_shuffled &&
           (batch->is_segmentation || !batch->swap);
}

static void decode_values(Batch *batch, Piece *piece, Neighbours *waiting)
{
    if (batch->decompressor.compressor == RAW && !has_size(piece, piece->data.len))
        return;
    Copy copy;
    size_t offset = plan_copy(batch, piece, &copy);
    if (!copy.depth && copy.run == piece->size) {
        flush(waiting);
        decode_whole(batch, piece, piece->to);
        return;
    }
    size_t needed = is_ready_as_stored(batch) ? 0 : piece->size;
    if (!is_next(waiting, &copy, piece->to) || needed > batch->scratch_size - waiting->scratch_used)
        flush(waiting);
    const byte *chunk = piece->data.buf;
    if (needed) {
        byte *spare = batch->scratch + waiting->scratch_used;
        if (!decode_whole(batch, piece, spare))
            return;
        waiting->scratch_used += needed;
        chunk = spare;
    }
    if (!waiting->count) {
        waiting->copy = copy;
        waiting->to = piece->to;
    }
    waiting->sources[waiting->count++] = chunk + offset;
}

static void decode_labels(Batch *batch, Piece *piece)
{
    Bytes data = data_of(piece);
    if (!is_ready_as_stored(batch)) {
        size_t size;
        if (!decompress(&batch->decompressor, data, batch->scratch, batch->limit, &size,
                        &piece->damage))
            return;
        data = (Bytes){batch->scratch, size};
    } else if (data.size > (size_t)batch->limit) {
        refuse(&piece->damage, "it expands to more than the %zd bytes expected", batch->limit);
        return;
    }
    Labels labels = {
        .shape = piece->shape,
        .block = batch->block,
        .within = piece->within,
        .to = piece->to,
        .to_strides = batch->target.strides,
        .item_size = batch->target.itemsize,
        .swap = batch->swap,
        .may_bypass_cache = batch->target.len >= UNCACHED_TARGET_BYTES,
    };
    decode_segmentation(data, &labels, &piece->damage);
}

static void decode_batch(Batch *batch)
{
    Neighbours waiting = {.count = 0};
    for (Piece *piece = batch->pieces; piece < batch->pieces + batch->count; piece++) {
        if (piece->to && batch->is_segmentation)
            decode_labels(batch, piece);
        else if (piece->to)
            decode_values(batch, piece, &waiting);
    }
    flush(&waiting);
    finish_streaming();
}

static size_t scratch_needed(const Batch *batch)
{
    if (is_ready_as_stored(batch))
        return 0;
    if (batch->is_segmentation)
        return batch->limit;
    size_t largest = 0, together = 0;
    for (Piece *piece = batch->pieces; piece < batch->pieces + batch->count; piece++) {
        if (!piece->to)
            continue;
        Copy copy;
        plan_copy(batch, piece, &copy);
        if (copy.depth || copy.run != piece->size) {
            largest = MAX(largest, piece->size);
            together = MIN(together + piece->size, NEIGHBOURS_BYTES);
        }
    }
    return MAX(largest, together);
}

static size_t largest_shuffled(const Batch *batch)
{
    size_t largest = 0;
    for (Piece *piece = batch->pieces; piece < batch->pieces + batch->count; piece++)
        if (batch->is_shuffled && piece->to)
            largest = MAX(largest, piece->size);
    return largest;
}

/* As NumPy does, this clips a slice to its axis. */
static bool parse_slice(PyObject *slice, Py_ssize_t length, Range *range)
{
    Py_ssize_t stop;
    if (!PySlice_Check(slice))
        return bad_type("within and place must hold slices");
    if (PySlice_Unpack(slice, &range->start, &stop, &range->step) < 0)
        return false;
    if (range->step < 1)
        return bad_argument("a step must be positive");
    range->count = PySlice_AdjustIndices(length, &range->start, &stop, range->step);
    if (range->count < 2)
        range->step = 1;
    return true;
}

static bool parse_piece(const Py_buffer *target, PyObject *item, Piece *piece)
{
    PyObject *data, *shape, *within, *place;
    if (!PyTuple_Check(item))
        return bad_type("a piece must be a tuple");
    if (!PyArg_ParseTuple(item, "OO!O!O!:piece", &data, &PyTuple_Type, &shape, &PyTuple_Type,
                          &within, &PyTuple_Type, &place))
        return false;
    if (PyTuple_GET_SIZE(shape) != target->ndim || PyTuple_GET_SIZE(within) != target->ndim ||
        PyTuple_GET_SIZE(place) != target->ndim)
        return bad_argument("shape, within and place must have the target's rank");

    Py_ssize_t size = target->itemsize, offset = 0;
    bool is_empty = !size;
    for (int axis = 0; axis < target->ndim; axis++) {
        Py_ssize_t length = PyNumber_AsSsize_t(PyTuple_GET_ITEM(shape, axis), PyExc_OverflowError);
        if (length == -1 && PyErr_Occurred())
            return false;
        if (length < 0 || __builtin_mul_overflow(size, length, &size) || size > PY_SSIZE_T_MAX / 4)
            return bad_argument("a chunk's shape is negative or too large");
        Range placed;
        if (!parse_slice(PyTuple_GET_ITEM(within, axis), length, &piece->within[axis]) ||
            !parse_slice(PyTuple_GET_ITEM(place, axis), target->shape[axis], &placed))
            return false;
        if (placed.step != 1 || placed.count != piece->within[axis].count)
            return bad_argument("place must have no step, and the shape that within has");
        piece->shape[axis] = length;
        offset += placed.start * target->strides[axis];
        is_empty |= !placed.count;
    }
    piece->size = size;
    piece->to = is_empty ? NULL : (byte *)target->buf + offset;
    return PyObject_GetBuffer(data, &piece->data, PyBUF_SIMPLE) == 0;
}

static bool parse_pieces(Batch *batch, PyObject *sequence)
{
    PyObject *items = PySequence_Tuple(sequence);
    if (!items)
        return false;
    Py_ssize_t count = PyTuple_GET_SIZE(items), rank = batch->target.ndim;
    batch->pieces = PyMem_Calloc(count, sizeof(Piece));
    batch->shapes = PyMem_Calloc(count * rank, sizeof(Py_ssize_t));
    batch->ranges = PyMem_Calloc(count * rank, sizeof(Range));
    bool is_parsed = (batch->pieces && batch->shapes && batch->ranges) || PyErr_NoMemory();
    for (Py_ssize_t at = 0; is_parsed && at < count; at++) {
        Piece *piece = &batch->pieces[batch->count++];
        piece->shape = batch->shapes + at * rank;
        piece->within = batch->ranges + at * rank;
        is_parsed = parse_piece(&batch->target, PyTuple_GET_ITEM(items, at), piece);
    }
    Py_DECREF(items);
    return is_parsed;
}

/* Dates and records have no buffer format, so none is asked for, and the dtype must say whether
 * the elements are pointers. */
static bool parse_target(Batch *batch, PyObject *array)
{
    PyObject *dtype = PyObject_GetAttrString(array, "dtype");
    PyObject *has_objects = dtype ? PyObject_GetAttrString(dtype, "hasobject") : NULL;
    bool is_plain = has_objects == Py_False;
    Py_XDECREF(has_objects);
    Py_XDECREF(dtype);
    if (!is_plain)
        return bad_type("the target must be an array of fixed-size values");
    if (PyObject_GetBuffer(array, &batch->target, PyBUF_STRIDES | PyBUF_WRITABLE) < 0)
        return false;
    if (batch->target.ndim > MOST_AXES)
        return bad_argument("the target has too many axes");
    if (batch->swap < 0 || (batch->swap && batch->target.itemsize % batch->swap))
        return bad_argument("swap must be 0, or divide the item size");
    return true;
}

static bool parse_block(Batch *batch, PyObject *block)
{
    Py_ssize_t *edges = batch->block, voxels = 1;
    batch->is_segmentation = block != Py_None;
    if (!batch->is_segmentation)
        return true;
    if (batch->is_shuffled)
        return bad_argument("a segmentation is never shuffled");
    if (!PyArg_Parse(block, "(nnn):block", &edges[0], &edges[1], &edges[2]))
        return false;
    for (int axis = 0; axis < 3; axis++)
        if (edges[axis] < 1 || __builtin_mul_overflow(voxels, edges[axis], &voxels) ||
            voxels > MOST_BLOCK_VOXELS)
            return bad_argument("the block is empty or too large");
    if (batch->target.ndim != 4 || (batch->target.itemsize != 4 && batch->target.itemsize != 8))
        return bad_argument("a segmentation has four axes, and labels of 4 or 8 bytes");
    return batch->limit >= 0 || bad_argument("the limit is negative");
}

static bool parse_compressor(Batch *batch, const char *name)
{
    static const char *const names[] = {
        [RAW] = "raw", [BLOSC] = "blosc", [ZSTD] = "zstd", [GZIP] = "gzip"};
    static const char shuffle[] = "shuffle+";
    if ((batch->is_shuffled = !strncmp(name, shuffle, strlen(shuffle))))
        name += strlen(shuffle);
    for (Compressor compressor = RAW; compressor <= GZIP; compressor++)
        if (!strcmp(name, names[compressor]))
            return open_decompressor(&batch->decompressor, compressor) || PyErr_NoMemory();
    return bad_argument("the compressor must be raw, blosc, zstd or gzip");
}

static PyObject *damage_by_position(const Batch *batch)
{
    PyObject *damage = PyDict_New();
    for (Py_ssize_t at = 0; damage && at < batch->count; at++) {
        const char *text = batch->pieces[at].damage.text;
        if (!*text)
            continue;
        PyObject *position = PyLong_FromSsize_t(at), *reason = PyUnicode_FromString(text);
        if (!position || !reason || PyDict_SetItem(damage, position, reason) < 0)
            Py_CLEAR(damage);
        Py_XDECREF(position);
        Py_XDECREF(reason);
    }
    return damage;
}

static PyObject *run(Batch *batch)
{
    Py_BEGIN_ALLOW_THREADS
    batch->scratch_size = scratch_needed(batch);
    batch->scratch = malloc(MAX(batch->scratch_size, 1));
    batch->shuffled = malloc(MAX(largest_shuffled(batch), 1));
    if (batch->scratch && batch->shuffled)
        decode_batch(batch);
    Py_END_ALLOW_THREADS
    return batch->scratch && batch->shuffled ? damage_by_position(batch) : PyErr_NoMemory();
}

static void release(Batch *batch)
{
    for (Py_ssize_t at = 0; at < batch->count; at++)
        PyBuffer_Release(&batch->pieces[at].data);
    PyBuffer_Release(&batch->target);
    PyMem_Free(batch->pieces);
    PyMem_Free(batch->shapes);
    PyMem_Free(batch->ranges);
    free(batch->scratch);
    free(batch->shuffled);
    close_decompressor(&batch->decompressor);
}

PyObject *decode_many(PyObject *Py_UNUSED(module), PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"compressor", "swap", "block", "pieces", "target", "limit", NULL};
    const char *compressor;
    PyObject *block, *pieces, *target, *damage = NULL;
    Batch batch = {.count = 0};
    if (PyArg_ParseTupleAndKeywords(arguments, keywords, "snOOOn:decode_many", names, &compressor,
                                    &batch.swap, &block, &pieces, &target, &batch.limit) &&
        parse_compressor(&batch, compressor) && parse_target(&batch, target) &&
        parse_block(&batch, block) && parse_pieces(&batch, pieces))
        damage = run(&batch);
    release(&batch);
    return damage;
}
