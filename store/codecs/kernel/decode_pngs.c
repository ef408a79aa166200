/* decode_pngs: 8-bit grey, RGB and RGBA images without interlacing (https://www.w3.org/TR/png-3/). */
#include "kernel.h"

#include <libdeflate.h>

#define SIGNATURE "\x89PNG\r\n\x1a\n"
#define CHUNK_FRAME 12 /* a length and a type before the content, and a checksum after it */

typedef struct {
    Py_buffer file, pixels;
} Image;

typedef struct {
    const byte *type;
    Bytes content;
} Chunk;

static size_t load_big_endian(const byte *at)
{
    return __builtin_bswap32(load_u32(at));
}

static bool is_of_type(Chunk chunk, const char *type)
{
    return !memcmp(chunk.type, type, 4);
}

/* Takes a chunk off the start of `rest`. False if it is cut short or fails its checksum. */
static bool take_chunk(Bytes *rest, Chunk *chunk)
{
    if (rest->size < CHUNK_FRAME)
        return false;
    size_t size = load_big_endian(rest->start);
    if (size > rest->size - CHUNK_FRAME)
        return false;
    *chunk = (Chunk){rest->start + 4, {rest->start + 8, size}};
    *rest = (Bytes){rest->start + size + CHUNK_FRAME, rest->size - size - CHUNK_FRAME};
    return libdeflate_crc32(0, chunk->type, 4 + size) == load_big_endian(rest->start - 4);
}

static size_t samples_of(const Py_buffer *pixels)
{
    return pixels->ndim == 3 ? pixels->shape[2] : 1;
}

static bool describes(Chunk header, const Py_buffer *pixels)
{
    size_t samples = samples_of(pixels);
    const byte *fields = header.content.start;
    /* Bit depth, colour type, compression, filter method and interlacing. */
    const byte plain[] = {8, samples == 1 ? 0 : samples == 3 ? 2 : 6, 0, 0, 0};
    return is_of_type(header, "IHDR") && header.content.size == 8 + sizeof plain &&
           load_big_endian(fields) == (size_t)pixels->shape[1] &&
           load_big_endian(fields + 4) == (size_t)pixels->shape[0] &&
           !memcmp(fields + 8, plain, sizeof plain);
}

/* A type that begins in lower case is optional, but acTL makes the file an animation. */
static bool can_be_ignored(Chunk chunk)
{
    return (chunk.type[0] & 0x20 && !is_of_type(chunk, "acTL")) || is_of_type(chunk, "PLTE");
}

/* The zlib stream of the rows. If it is in several chunks, they are joined in `spare`. */
static bool find_stream(const Image *image, byte *spare, Bytes *stream)
{
    Bytes rest = {image->file.buf, image->file.len};
    Chunk chunk;
    if (rest.size < 8 || memcmp(rest.start, SIGNATURE, 8))
        return false;
    rest = (Bytes){rest.start + 8, rest.size - 8};
    if (!take_chunk(&rest, &chunk) || !describes(chunk, &image->pixels))
        return false;
    *stream = (Bytes){NULL, 0};
    for (bool follows_data = false; take_chunk(&rest, &chunk);
         follows_data = is_of_type(chunk, "IDAT")) {
        if (is_of_type(chunk, "IEND"))
            return stream->start;
        if (!is_of_type(chunk, "IDAT")) {
            if (!can_be_ignored(chunk))
                return false;
        } else if (!stream->start) {
            *stream = chunk.content;
        } else if (follows_data) {
            if (stream->start != spare)
                stream->start = memcpy(spare, stream->start, stream->size);
            memcpy(spare + stream->size, chunk.content.start, chunk.content.size);
            stream->size += chunk.content.size;
        } else {
            return false;
        }
    }
    return false;
}

/* Whichever neighbour is nearest to left + above - corner, in a form that needs no branch. */
static inline int paeth(int left, int above, int corner)
{
    int to_left = abs(above - corner), to_above = abs(left - corner);
    int to_corner = abs(left + above - 2 * corner);
    int nearer = to_above <= to_corner ? above : corner;
    return to_left <= MIN(to_above, to_corner) ? left : nearer;
}

enum { NONE, SUB, UP, AVERAGE, PAETH };

/* The neighbours to the left stay in registers, as each pixel has to wait for them. */
SPECIALISED void add_predictions(int filter, const byte *restrict stored, const byte *restrict above,
                                 byte *restrict row, size_t size, size_t samples)
{
    byte left[4] = {0}, corner[4] = {0};
    for (size_t pixel = 0; pixel < size; pixel += samples)
        for (size_t sample = 0; sample < samples; sample++) {
            size_t at = pixel + sample;
            int predicted = filter == SUB       ? left[sample]
                            : filter == AVERAGE ? (left[sample] + above[at]) / 2
                                                : paeth(left[sample], above[at], corner[sample]);
            row[at] = left[sample] = stored[at] + predicted;
            corner[sample] = above[at];
        }
}

SPECIALISED bool unfilter(const byte *stored, const byte *above, byte *row, size_t height,
                          size_t size, size_t samples)
{
    for (size_t y = 0; y < height; y++, above = row, row += size, stored += size) {
        switch (*stored++) {
        case NONE:
            memcpy(row, stored, size);
            break;
        case UP:
            for (size_t at = 0; at < size; at++)
                row[at] = stored[at] + above[at];
            break;
        case SUB:
            add_predictions(SUB, stored, above, row, size, samples);
            break;
        case AVERAGE:
            add_predictions(AVERAGE, stored, above, row, size, samples);
            break;
        case PAETH:
            add_predictions(PAETH, stored, above, row, size, samples);
            break;
        default:
            return false;
        }
    }
    return true;
}

/* For a row of zeros above the image, the rows with a filter byte each, and a joined stream. */
static size_t scratch_needed(const Image *image)
{
    size_t height = image->pixels.shape[0], size = image->pixels.len;
    return size / height + (size + height) + image->file.len;
}

static bool decode(struct libdeflate_decompressor *deflate, const Image *image, byte *scratch)
{
    size_t height = image->pixels.shape[0], row_size = image->pixels.len / height;
    size_t stored_size = height * (1 + row_size);
    byte *zeros = memset(scratch, 0, row_size), *stored = scratch + row_size;
    Bytes stream;
    if (!find_stream(image, stored + stored_size, &stream) ||
        libdeflate_zlib_decompress(deflate, stream.start, stream.size, stored, stored_size, NULL) !=
            LIBDEFLATE_SUCCESS)
        return false;
    switch (samples_of(&image->pixels)) {
    case 1:
        return unfilter(stored, zeros, image->pixels.buf, height, row_size, 1);
    case 3:
        return unfilter(stored, zeros, image->pixels.buf, height, row_size, 3);
    default:
        return unfilter(stored, zeros, image->pixels.buf, height, row_size, 4);
    }
}

static bool parse_image(PyObject *item, Image *image)
{
    PyObject *file, *array;
    if (!PyTuple_Check(item))
        return bad_type("an image must be a tuple");
    if (!PyArg_ParseTuple(item, "OO:image", &file, &array) ||
        PyObject_GetBuffer(file, &image->file, PyBUF_SIMPLE) < 0)
        return false;
    Number number;
    if (!get_numbers(array, PyBUF_WRITABLE, &image->pixels, &number))
        return false;
    const Py_buffer *pixels = &image->pixels;
    bool is_colour = pixels->ndim == 3 && (pixels->shape[2] == 3 || pixels->shape[2] == 4);
    return (number == U8 && pixels->len && (pixels->ndim == 2 || is_colour)) ||
           bad_argument("the pixels must be uint8, in rows of grey, RGB or RGBA");
}

static PyObject *decode_all(PyObject *items, Image *images)
{
    Py_ssize_t count = PyTuple_GET_SIZE(items), done = 0;
    size_t largest = 1;
    for (Py_ssize_t at = 0; at < count; at++) {
        if (!parse_image(PyTuple_GET_ITEM(items, at), &images[at]))
            return NULL;
        largest = MAX(largest, scratch_needed(&images[at]));
    }
    struct libdeflate_decompressor *deflate = libdeflate_alloc_decompressor();
    byte *scratch = malloc(largest);
    bool has_memory = deflate && scratch;
    Py_BEGIN_ALLOW_THREADS
    while (has_memory && done < count && decode(deflate, &images[done], scratch))
        done++;
    Py_END_ALLOW_THREADS
    free(scratch);
    libdeflate_free_decompressor(deflate);
    return has_memory ? PyBool_FromLong(done == count) : PyErr_NoMemory();
}

PyObject *decode_pngs(PyObject *Py_UNUSED(module), PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"images", NULL};
    PyObject *sequence, *items;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O:decode_pngs", names, &sequence) ||
        !(items = PySequence_Tuple(sequence)))
        return NULL;
    Image *images = PyMem_Calloc(PyTuple_GET_SIZE(items), sizeof(Image));
    PyObject *result = images ? decode_all(items, images) : PyErr_NoMemory();
    for (Py_ssize_t at = 0; images && at < PyTuple_GET_SIZE(items); at++) {
        PyBuffer_Release(&images[at].file);
        PyBuffer_Release(&images[at].pixels);
    }
    PyMem_Free(images);
    Py_DECREF(items);
    return result;
}
