/* Neuroglancer's compressed_segmentation. drivers/precomputed/segmentation.py gives the layout. */
#include "stream.h"

#define WORD 4
#define HEADER (2 * WORD)

typedef struct {
    size_t table, indices; /* in bytes from the start of the channel */
    unsigned width;        /* of an index, in bits */
} Block;

static inline Block block_at(const byte *header)
{
    uint32_t first = load_u32(header);
    return (Block){(first & 0xffffff) * WORD, (size_t)load_u32(header + WORD) * WORD, first >> 24};
}

static size_t blocks_along(const Labels *labels, int axis)
{
    return ((size_t)labels->shape[axis + 1] + labels->block[axis] - 1) / labels->block[axis];
}

/* After this, only an index that points past the end of its table can lead outside the channel. */
static bool has_sound_headers(Bytes channel, const Labels *labels, Reason *why)
{
    size_t blocks = blocks_along(labels, 0) * blocks_along(labels, 1) * blocks_along(labels, 2);
    size_t voxels = labels->block[0] * labels->block[1] * labels->block[2];
    if (blocks > channel.size / HEADER)
        return refuse(why, "its block headers are cut short");
    for (size_t number = 0; number < blocks; number++) {
        Block block = block_at(channel.start + number * HEADER);
        if (block.width > 32 || block.width & (block.width - 1))
            return refuse(why, "a block has indices of a width other than (0, 1, 2, 4, 8, 16, 32)");
        if (block.width && block.indices + (voxels * block.width + 31) / 32 * WORD > channel.size)
            return refuse(why, "a block's indices lie outside it");
        if (block.table + labels->item_size > channel.size)
            return refuse(why, "a block's table lies outside it");
    }
    return true;
}

/* `count` voxels of a block, `step` apart, from the one numbered `voxel`. */
SPECIALISED bool decode_run(Bytes channel, Block block, size_t voxel, size_t step, size_t count,
                            byte *to, Py_ssize_t stride, size_t item_size, unsigned width)
{
    const byte *table = channel.start + block.table;
    if (!width) {
        uint64_t label = 0;
        memcpy(&label, table, item_size);
        for (size_t at = 0; at < count; at++)
            memcpy(to + (Py_ssize_t)at * stride, &label, item_size);
        return true;
    }
    const byte *indices = channel.start + block.indices;
    size_t entries = (channel.size - block.table) / item_size;
    uint32_t mask = UINT32_MAX >> (32 - width);
    /* The usual block is 8 voxels wide, so that the indices of a row are whole bytes. */
    if (count == 8 && step == 1 && width <= 8 && voxel % 8 == 0 && mask < entries) {
        uint64_t row = 0;
        memcpy(&row, indices + voxel / 8 * width, width);
        for (int at = 0; at < 8; at++)
            memcpy(to + at * stride, table + (row >> at * width & mask) * item_size, item_size);
        return true;
    }
    for (size_t at = 0; at < count; at++) {
        size_t bit = (voxel + at * step) * width;
        size_t index = load_u32(indices + bit / 32 * WORD) >> bit % 32 & mask;
        if (index >= entries)
            return false;
        memcpy(to + (Py_ssize_t)at * stride, table + index * item_size, item_size);
    }
    return true;
}

/* One row along x. `first_voxel` is the number that the row's first voxel has in each block. */
SPECIALISED bool decode_row(Bytes channel, const byte *headers, size_t first_voxel, Range xs,
                            size_t edge, byte *to, Py_ssize_t stride, size_t item_size)
{
    size_t number = xs.start / edge, x = xs.start % edge;
    for (size_t done = 0; done < (size_t)xs.count;) {
        size_t count = MIN((edge - x - 1) / xs.step + 1, xs.count - done);
        Block block = block_at(headers + number * HEADER);
        byte *place = to + (Py_ssize_t)done * stride;
        bool is_sound;
#define RUN(width)                                                                                 \
    is_sound = decode_run(channel, block, first_voxel + x, xs.step, count, place, stride,          \
                          item_size, width);                                                       \
    break
        switch (block.width) {
        case 0: RUN(0);
        case 1: RUN(1);
        case 2: RUN(2);
        case 4: RUN(4);
        case 8: RUN(8);
        default: RUN(block.width);
        }
#undef RUN
        if (!is_sound)
            return false;
        done += count;
        x += count * xs.step;
        number += xs.step == 1 ? 1 : x / edge;
        x = xs.step == 1 ? 0 : x % edge;
    }
    return true;
}

static bool decode_any_row(Bytes channel, const byte *headers, size_t first_voxel,
                           const Labels *labels, byte *to)
{
    Range xs = labels->within[3], dense = {xs.start, 1, xs.count};
    size_t edge = labels->block[2], item_size = labels->item_size;
    Py_ssize_t stride = labels->to_strides[3];
    bool is_dense = xs.step == 1 && stride == (Py_ssize_t)item_size;
    if (item_size == 4)
        return is_dense ? decode_row(channel, headers, first_voxel, dense, edge, to, 4, 4)
                        : decode_row(channel, headers, first_voxel, xs, edge, to, stride, 4);
    return is_dense ? decode_row(channel, headers, first_voxel, dense, edge, to, 8, 8)
                    : decode_row(channel, headers, first_voxel, xs, edge, to, stride, 8);
}

static bool decode_channel(Bytes channel, const Labels *labels, byte *to, Reason *why)
{
    Range zs = labels->within[1], ys = labels->within[2];
    const Py_ssize_t *edges = labels->block, *strides = labels->to_strides;
    size_t along_y = blocks_along(labels, 1), along_x = blocks_along(labels, 2);
    byte staged[2048];
    size_t row_size = labels->within[3].count * labels->item_size;
    size_t all_offsets = (uintptr_t)to | strides[1] | strides[2] | row_size;
    bool is_streamed = labels->may_bypass_cache && !labels->swap && row_size <= sizeof staged &&
                       strides[3] == (Py_ssize_t)labels->item_size && all_offsets % CACHE_LINE == 0;
    for (Py_ssize_t plane = 0; plane < zs.count; plane++)
        for (Py_ssize_t row = 0; row < ys.count; row++) {
            size_t z = zs.start + plane * zs.step, y = ys.start + row * ys.step;
            size_t first_block = (z / edges[0] * along_y + y / edges[1]) * along_x;
            size_t first_voxel = (z % edges[0] * edges[1] + y % edges[1]) * edges[2];
            const byte *headers = channel.start + first_block * HEADER;
            byte *place = to + plane * strides[1] + row * strides[2];
            if (!decode_any_row(channel, headers, first_voxel, labels, is_streamed ? staged : place))
                return refuse(why, "a block's table lies outside it");
            if (is_streamed)
                stream(place, staged, row_size);
            for (Py_ssize_t x = 0; labels->swap && x < labels->within[3].count; x++)
                swap_bytes(place + x * strides[3], labels->item_size, labels->swap);
        }
    return true;
}

bool decode_segmentation(Bytes data, const Labels *labels, Reason *why)
{
    size_t channels = labels->shape[0], words = data.size / WORD;
    if (data.size % WORD)
        return refuse(why, "its %zu bytes are not whole words", data.size);
    if (words < channels)
        return refuse(why, "its channel offsets are cut short or overlap");
    Range wanted = labels->within[0];
    for (Py_ssize_t at = 0; at < wanted.count; at++) {
        size_t start = load_u32(data.start + (wanted.start + at * wanted.step) * WORD);
        if (start < channels || start > words)
            return refuse(why, "its channel offsets are cut short or overlap");
        Bytes channel = {data.start + start * WORD, data.size - start * WORD};
        if (!has_sound_headers(channel, labels, why) ||
            !decode_channel(channel, labels, labels->to + at * labels->to_strides[0], why))
            return false;
    }
    return true;
}
