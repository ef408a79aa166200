/* Blosc, zstd, gzip and zlib, each into a buffer that bounds what it may expand to. */
#include "kernel.h"

#include <blosc.h>
#include <libdeflate.h>
#include <zstd.h>
#include <zstd_errors.h>

static bool too_large(Reason *why, size_t room)
{
    return refuse(why, "it expands to more than the %zu bytes expected", room);
}

/* Blosc is not told how long its input is, and believes the header (README_CHUNK_FORMAT.rst). */
static bool has_sound_blosc_header(Bytes data, size_t room, Reason *why)
{
    if (data.size < BLOSC_MIN_HEADER_LENGTH)
        return refuse(why, "the Blosc header is cut short");
    byte flags = data.start[2], item_size = data.start[3];
    size_t decoded = load_u32(data.start + 4), block = load_u32(data.start + 8);
    size_t encoded = load_u32(data.start + 12);
    if (encoded > data.size)
        return refuse(why, "Blosc data of %zu bytes is cut to %zu", encoded, data.size);
    if (decoded > room)
        return too_large(why, room);
    if (decoded > BLOSC_MAX_BUFFERSIZE || encoded > INT32_MAX || !item_size || !block ||
        block > MAX(decoded, 1))
        return refuse(why, "the Blosc header is damaged");

    bool is_stored = flags & BLOSC_MEMCPYED;
    size_t blocks = is_stored ? 0 : (decoded + block - 1) / block;
    size_t table_end = BLOSC_MIN_HEADER_LENGTH + 4 * blocks;
    if (is_stored ? encoded != table_end + decoded : encoded < table_end)
        return refuse(why, "the Blosc header is damaged");
    for (size_t entry = BLOSC_MIN_HEADER_LENGTH; entry < table_end; entry += 4) {
        size_t offset = load_u32(data.start + entry);
        if (offset < table_end || offset + 4 > encoded)
            return refuse(why, "a Blosc block lies outside it");
    }
    return true;
}

static bool from_blosc(Bytes data, byte *out, size_t room, size_t *size, Reason *why)
{
    if (!has_sound_blosc_header(data, room, why))
        return false;
    *size = load_u32(data.start + 4);
    /* This call takes no global lock, and with one thread it starts none. */
    if (*size && blosc_decompress_ctx(data.start, out, *size, 1) != (int)*size)
        return refuse(why, "the Blosc data is damaged");
    return true;
}

/* libzstd would also try the formats from before its version 1, which no store uses. */
static bool starts_zstd_frame(Bytes data)
{
    uint32_t magic = data.size < 4 ? 0 : load_u32(data.start);
    return magic == ZSTD_MAGICNUMBER ||
           (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START;
}

static bool from_zstd(ZSTD_DCtx *zstd, Bytes data, byte *out, size_t room, size_t *size, Reason *why)
{
    do {
        if (!starts_zstd_frame(data))
            return refuse(why, "it is not a zstd frame");
        size_t used = ZSTD_findFrameCompressedSize(data.start, data.size);
        if (ZSTD_isError(used))
            return refuse(why, "the zstd frame is damaged or cut short");
        size_t made = ZSTD_decompressDCtx(zstd, out + *size, room - *size, data.start, used);
        if (ZSTD_getErrorCode(made) == ZSTD_error_dstSize_tooSmall)
            return too_large(why, room);
        if (ZSTD_isError(made))
            return refuse(why, "zstd: %s", ZSTD_getErrorName(made));
        *size += made;
        data = (Bytes){data.start + used, data.size - used};
    } while (data.size);
    return true;
}

static bool is_all_zeros(Bytes data)
{
    for (size_t at = 0; at < data.size; at++)
        if (data.start[at])
            return false;
    return true;
}

static bool from_gzip(struct libdeflate_decompressor *deflate, Bytes data, byte *out, size_t room,
                      size_t *size, Reason *why)
{
    bool is_gzip = data.size >= 2 && data.start[0] == 0x1f && data.start[1] == 0x8b;
    do {
        size_t used, made;
        enum libdeflate_result result =
            (is_gzip ? libdeflate_gzip_decompress_ex : libdeflate_zlib_decompress_ex)(
                deflate, data.start, data.size, out + *size, room - *size, &used, &made);
        if (result == LIBDEFLATE_INSUFFICIENT_SPACE)
            return too_large(why, room);
        if (result != LIBDEFLATE_SUCCESS)
            return refuse(why, "the compressed stream is cut short or damaged");
        *size += made;
        data = (Bytes){data.start + used, data.size - used};
    } while (!is_all_zeros(data));
    return true;
}

bool decompress(Decompressor *self, Bytes data, byte *out, size_t room, size_t *size, Reason *why)
{
    *size = 0;
    switch (self->compressor) {
    case BLOSC:
        return from_blosc(data, out, room, size, why);
    case ZSTD:
        return from_zstd(self->zstd, data, out, room, size, why);
    case GZIP:
        return from_gzip(self->deflate, data, out, room, size, why);
    default:
        if (data.size > room)
            return too_large(why, room);
        memmove(out, data.start, *size = data.size);
        return true;
    }
}

bool open_decompressor(Decompressor *self, Compressor compressor)
{
    *self = (Decompressor){.compressor = compressor};
    if (compressor == ZSTD)
        return (self->zstd = ZSTD_createDCtx());
    if (compressor == GZIP)
        return (self->deflate = libdeflate_alloc_decompressor());
    return true;
}

void close_decompressor(Decompressor *self)
{
    ZSTD_freeDCtx(self->zstd);
    libdeflate_free_decompressor(self->deflate);
}
