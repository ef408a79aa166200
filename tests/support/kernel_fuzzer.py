"""Feeds damaged chunks to a build of the kernel: `kernel_fuzzer.py FOLDER SEED ROUNDS`.

FOLDER has the builds and `samples.pickle`. This runs with AddressSanitizer preloaded. That cannot
see inside the system's libraries, so inputs and outputs also lie against pages that fault.
"""

import ctypes
import importlib
import json
import math
import mmap
import pickle
import random
import sys
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

ROOM = 1 << 20
UNTOUCHED = 0xA5
EXTREMES = [
    0,
    1,
    2,
    15,
    16,
    17,
    255,
    256,
    0xFFFF,
    0xFFFFFF,
    1 << 24,
    0x7FFFFFFF,
    1 << 31,
    2**32 - 1,
]
NUMBERS = "BHILbhilfdg"


class Guarded:
    """Memory with an inaccessible page on either side."""

    def __init__(self):
        pages = np.frombuffer(mmap.mmap(-1, ROOM + 2 * mmap.PAGESIZE), np.uint8)
        for guard in (pages, pages[-mmap.PAGESIZE :]):
            address = ctypes.c_void_p(guard.ctypes.data)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        self._bytes = pages[mmap.PAGESIZE : -mmap.PAGESIZE]

    def array(self, shape, dtype=np.uint8):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        chosen = self._bytes[:size] if random.random() < 0.2 else self._bytes[ROOM - size :]
        chosen[:] = UNTOUCHED
        return chosen.view(dtype).reshape(shape)

    def holding(self, data):
        values = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
        (copy := self.array(values.shape, values.dtype))[...] = values
        return copy


def mutated(data):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 8])):
        # Headers and tables of offsets come first.
        at = random.randrange(min(len(data), random.choice([16, 64, ROOM])) or 1)
        word = at // 4 * 4
        match random.randrange(7):
            case 0:
                data[at : at + 1] = random.randbytes(1)
            case 1 if data:
                data[at] ^= 1 << random.randrange(8)
            case 2:
                data[word : word + 4] = random.choice(EXTREMES).to_bytes(4, "little")
            case 3:
                near_the_end = max(0, len(data) // random.choice([1, 4]) - random.randrange(20))
                data[word : word + 3] = near_the_end.to_bytes(3, "little")
            case 4:
                del data[max(0, len(data) - random.choice([1, 4, 8, at])) :]
            case 5:
                del data[at : at + random.choice([1, 4, 32])]
            case 6:
                data[at:at] = data[at : at + random.choice([1, 4, 32])]
    return bytes(data)


def damaged(sample):
    """Often with its outer checks put right, so that the damage reaches what lies behind them."""
    data = mutated(sample["data"])
    if random.random() < 0.5 and sample["compressor"] == "blosc":
        return data[:12] + len(data).to_bytes(4, "little") + data[16:]
    if random.random() < 0.8 and sample["compressor"] == "gzip":
        return zlib.compress(mutated(zlib.decompress(sample["data"], wbits=47)), 1)
    return data


def random_slice(size):
    start = random.randrange(size)
    return slice(start, random.randint(start + 1, size), random.choice([1, 1, 1, 2, 5]))


def fuzz_chunks(native, sample, memory):
    """Up to three neighbours along the last axis, some damaged, with a margin around them."""
    values = sample["values"]
    is_plain = random.random() < 0.4  # so that a library writes straight against a guard page
    count, margin = (1, 0) if is_plain else (random.randint(1, 3), random.randrange(2))
    within = tuple(slice(None) if is_plain else random_slice(size) for size in values.shape)
    *others, width = (wanted := values[within]).shape
    shape = [size + 2 * margin for size in (*others, width * count)]
    if is_plain or random.random() < 0.7:
        target = memory[-1].array(shape, values.dtype)
    else:
        target = memory[-1].array(shape[::-1], values.dtype).T[::-1]
    untouched, pieces, intact = target.copy(), [], []
    for number in range(count):
        place = [slice(margin, margin + size) for size in others]
        place.append(slice(margin + number * width, margin + (number + 1) * width))
        intact.append(random.random() < 0.2)
        data = memory[number].holding(sample["data"] if intact[-1] else damaged(sample))
        pieces.append((data, values.shape, within, tuple(place)))
    kind = sample["compressor"], sample["swap"], sample["block"]
    damage = native.decode_many(*kind, pieces, target, 4 * values.nbytes + 4096)
    for number, (*_, place) in enumerate(pieces):
        if intact[number]:
            assert number not in damage, damage
            assert target[place].tobytes() == wanted.tobytes()
        target[place] = untouched[place]
    assert target.tobytes() == untouched.tobytes(), "it wrote outside its places"
    return ["refused" if number in damage else "decoded" for number in range(count)]


def png_chunks(file):
    at = 8
    while at < len(file):
        end = at + 8 + int.from_bytes(file[at : at + 4])
        yield file[at + 4 : at + 8], file[at + 8 : end]
        at = end + 4


def damaged_png(file):
    if random.random() < 0.3:
        return mutated(file)
    header, *middle, end = png_chunks(file)
    stream = b"".join(content for kind, content in middle if kind == b"IDAT")
    if random.random() < 0.7:
        stream = zlib.compress(mutated(zlib.decompress(stream)), 1)
    cut = random.randrange(len(stream))
    chunks = [header, (b"IDAT", stream[:cut]), (b"IDAT", stream[cut:]), end]
    if random.random() < 0.4:
        kind, content = chunks[at := random.randrange(len(chunks))]
        chunks[at] = kind, mutated(content)
    framed = (len(c).to_bytes(4) + k + c + zlib.crc32(k + c).to_bytes(4) for k, c in chunks)
    return file[:8] + b"".join(framed)


def fuzz_png(native, sample, memory):
    is_intact = random.random() < 0.1
    file = memory[0].holding(sample["data"] if is_intact else damaged_png(sample["data"]))
    pixels = memory[-1].array(sample["values"].shape)
    is_decoded = native.decode_pngs([(file, pixels)])
    assert not is_intact or (is_decoded and np.array_equal(pixels, sample["values"]))
    return ["decoded" if is_decoded else "refused"]


def fuzz_arithmetic(native, memory):
    """Any bits are numbers, so what counts here is shapes and undefined conversions."""
    shape = [random.choice([1, 2, 3, 9]) for _ in range(random.randrange(4))]
    shape.insert(
        random.randint(0, len(shape)), random.choice([1, 7, 40, 2100 if not shape else 64])
    )
    dtype = np.dtype(random.choice(NUMBERS))
    noise = np.frombuffer(random.randbytes(math.prod(shape) * dtype.itemsize), dtype)
    values = memory[0].holding(noise.reshape(shape))
    native.saturate(values, memory[-1].array(shape, random.choice(NUMBERS[:8])))
    factors = tuple(random.choice([1, 1, 2, 3, 64, 1 << 40]) for _ in shape)
    blocks = [-(-size // factor) for size, factor in zip(shape, factors, strict=True)]
    native.bin_means(values, factors, memory[-1].array(blocks, dtype))
    rows = values.reshape(shape[0], -1)
    counts = memory[1].holding(np.array([random.randint(-2, rows.shape[1] + 2) for _ in rows]))
    native.find_modes(rows, counts, memory[-1].array([len(rows)], dtype))


def fuzz_files(native, path):
    content = path.read_bytes()
    start, stop = sorted(random.randrange(2 * len(content)) for _ in range(2))
    (data, *_), absent = native.read_files([(str(path), start, stop), (f"{path}/x", 0, -1)], ROOM)
    assert (bytes(data), absent) == (content[start:stop], False)


def fuzz_page(scan, memory):
    """Any bytes are a page of some kind. Small numbers make the walks through it long."""
    page = bytes(random.choices([0, 0, 0, 1, 2, 3, random.randrange(256)], k=random.randrange(200)))
    data = memory[0].holding(mutated(page))
    consumed, _ = scan.snappy_elements(data, random.choice(EXTREMES))
    assert consumed <= len(data)
    ends = memory[-1].array([random.randrange(20)], np.int64)
    assert all(end <= len(data) for end in ends[: scan.byte_array_ends(data, ends)])
    values = memory[-1].array([random.randrange(300)], np.uint32)
    run = random.choice([0, *EXTREMES]), random.choice([-1, 7])
    consumed, produced, *_ = scan.decode_runs(data, random.randrange(40), values, *run)
    assert consumed <= len(data)
    assert produced <= len(values)


def main(folder, seed, rounds):
    sys.path.insert(0, folder)
    native, scan = map(importlib.import_module, ["native", "_scan"])
    samples = pickle.loads(Path(folder, "samples.pickle").read_bytes())
    memory = [Guarded() for _ in range(4)]
    outcomes = {name: Counter() for name in samples}
    for turn in range(int(rounds)):
        for name, sample in samples.items():
            Path(folder, "last").write_text(case := f"{name}, seed {seed}, round {turn}")
            random.seed(case)
            fuzz = fuzz_png if sample["compressor"] == "png" else fuzz_chunks
            outcomes[name].update(fuzz(native, sample, memory))
        Path(folder, "last").write_text(f"arithmetic, pages and files, seed {seed}, round {turn}")
        for _ in range(5):
            fuzz_arithmetic(native, memory)
        for _ in range(30):
            fuzz_page(scan, memory)
        fuzz_files(native, Path(__file__))
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
