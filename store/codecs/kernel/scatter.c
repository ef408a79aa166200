/* Copies between strided boxes. */
#include "stream.h"

static void sort_by_target_stride(Loop *loops, int depth)
{
    for (int next = 1; next < depth; next++) {
        Loop loop = loops[next];
        int at = next;
        for (; at && labs(loops[at - 1].to_stride) < labs(loop.to_stride); at--)
            loops[at] = loops[at - 1];
        loops[at] = loop;
    }
}

static bool continues(const Loop *outer, const Loop *inner)
{
    return outer->from_stride == inner->count * inner->from_stride &&
           outer->to_stride == inner->count * inner->to_stride;
}

void simplify_copy(Copy *copy)
{
    Loop *loops = copy->loops;
    sort_by_target_stride(loops, copy->depth);
    int depth = 0;
    for (int next = 0; next < copy->depth; next++) {
        Loop loop = loops[next];
        if (loop.count == 1)
            continue;
        if (depth && continues(&loops[depth - 1], &loop))
            loop.count *= loops[--depth].count;
        loops[depth++] = loop;
    }
    Py_ssize_t run = copy->run;
    if (depth && loops[depth - 1].from_stride == run && loops[depth - 1].to_stride == run)
        copy->run *= loops[--depth].count;
    copy->depth = depth;
}

void try_bypassing_cache(Copy *copy, const byte *to)
{
    size_t all_offsets = (uintptr_t)to | copy->run;
    for (int level = 0; level < copy->depth; level++)
        all_offsets |= copy->loops[level].to_stride;
    copy->bypasses_cache = all_offsets % CACHE_LINE == 0;
}

bool is_same_copy(const Copy *one, const Copy *other)
{
    return one->depth == other->depth && one->run == other->run &&
           !memcmp(one->loops, other->loops, one->depth * sizeof(Loop));
}

SPECIALISED void move_runs(Loop loop, const byte *const *sources, int count, Py_ssize_t from,
                           byte *to, size_t run)
{
    if (count == 1) {
        const byte *source = sources[0] + from;
        for (Py_ssize_t at = 0; at < loop.count; at++)
            memcpy(to + at * loop.to_stride, source + at * loop.from_stride, run);
        return;
    }
    for (Py_ssize_t at = 0; at < loop.count; at++)
        for (int source = 0; source < count; source++)
            memcpy(to + at * loop.to_stride + source * run,
                   sources[source] + from + at * loop.from_stride, run);
}

/* A move of a size that the compiler knows is a few instructions, where any other is a call. */
static void innermost_loop(Loop loop, const byte *const *sources, int count, Py_ssize_t from,
                           byte *to, size_t run)
{
#define KNOWN(size) case size: move_runs(loop, sources, count, from, to, size); break
    switch (run) {
        KNOWN(1); KNOWN(2); KNOWN(4); KNOWN(8); KNOWN(16); KNOWN(32); KNOWN(64); KNOWN(128);
    default:
        move_runs(loop, sources, count, from, to, run);
    }
#undef KNOWN
}

static void stream_runs(Loop loop, const byte *const *sources, int count, Py_ssize_t from, byte *to,
                        size_t run)
{
    for (Py_ssize_t at = 0; at < loop.count; at++)
        for (int source = 0; source < count; source++)
            stream(to + at * loop.to_stride + source * run,
                   sources[source] + from + at * loop.from_stride, run);
}

static void loop_from(int level, const Copy *copy, const byte *const *sources, int count,
                      Py_ssize_t from, byte *to)
{
    Loop loop = copy->depth ? copy->loops[level] : (Loop){.count = 1};
    if (level + 1 >= copy->depth) {
        (copy->bypasses_cache ? stream_runs : innermost_loop)(loop, sources, count, from, to,
                                                              copy->run);
        return;
    }
    for (Py_ssize_t at = 0; at < loop.count; at++)
        loop_from(level + 1, copy, sources, count, from + at * loop.from_stride,
                  to + at * loop.to_stride);
}

void scatter(const Copy *copy, const byte *const *sources, int count, byte *to)
{
    loop_from(0, copy, sources, count, 0, to);
}

#define SWAP_EACH(bits)                                                                            \
    for (size_t at = 0; at < size; at += bits / 8) {                                               \
        uint##bits##_t unit;                                                                       \
        memcpy(&unit, data + at, sizeof unit);                                                     \
        unit = __builtin_bswap##bits(unit);                                                        \
        memcpy(data + at, &unit, sizeof unit);                                                     \
    }

WIDEST_VECTORS void swap_bytes(byte *data, size_t size, size_t width)
{
    if (width == 2) {
        SWAP_EACH(16)
    } else if (width == 4) {
        SWAP_EACH(32)
    } else if (width == 8) {
        SWAP_EACH(64)
    } else if (width > 1) {
        for (size_t at = 0; at < size; at += width)
            for (byte *low = data + at, *high = low + width - 1; low < high; low++, high--) {
                byte kept = *low;
                *low = *high;
                *high = kept;
            }
    }
}

SPECIALISED void interleave(const byte *restrict from, byte *restrict to, size_t count, size_t width)
{
    for (size_t element = 0; element < count; element++)
        for (size_t plane = 0; plane < width; plane++)
            to[element * width + plane] = from[plane * count + element];
}

WIDEST_VECTORS void unshuffle(const byte *from, byte *to, size_t size, size_t width)
{
    if (width == 2)
        interleave(from, to, size / 2, 2);
    else if (width == 4)
        interleave(from, to, size / 4, 4);
    else if (width == 8)
        interleave(from, to, size / 8, 8);
    else
        interleave(from, to, size / width, width);
}
