/* Stores that bypass the CPU's caches, for a target too large to stay in them.
 *
 * An ordinary store first fetches the line that it will overwrite, which triples the time.
 */
#pragma once

#include "kernel.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define CACHE_LINE 64
#define UNCACHED_TARGET_BYTES (32 << 20)

/* `to` and `size` are multiples of CACHE_LINE. */
static inline void stream(byte *to, const byte *from, size_t size)
{
#ifdef __SSE2__
    for (size_t line = 0; line < size; line += CACHE_LINE)
        for (size_t part = 0; part < CACHE_LINE; part += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + line + part),
                             _mm_loadu_si128((const void *)(from + line + part)));
#else
    memcpy(to, from, size);
#endif
}

/* Without this, another thread could miss what was streamed. */
static inline void finish_streaming(void)
{
#ifdef __SSE2__
    _mm_sfence();
#endif
}
