"""From the byte ranges that are wanted to the requests that fetch them, and back. Pure."""

from collections.abc import Callable, Sequence

from fsmount.store.errors import StoreError
from fsmount.store.kv.values import NOW, Answer, ByteRange, Stat

LARGEST_REQUEST_BYTES = 8 << 20
"""Cloud stores give one connection about 100 MB/s, so this takes a few times their latency."""
_MERGED_GAP_BYTES = 512


class Plan:
    """Only ranges of a known version are merged or split, as only those surely fit together."""

    def __init__(
        self,
        ranges: Sequence[ByteRange],
        limit: int | None,
        describe: Callable[[str], str],
        *,
        splits: bool,
    ) -> None:
        self.requests: list[ByteRange] = []
        self.is_pinned = all(each.of for each in ranges)
        self._settled: dict[int, Answer] = {}
        self._places: list[tuple[range, slice | None]] = [(range(0), None)] * len(ranges)
        """For each range, its requests, and where it lies in them if it shares one."""
        pinned = []
        for number, (key, part, version) in enumerate(ranges):
            if version is None or part is None:
                self._places[number] = range(len(self.requests), len(self.requests) + 1), None
                self.requests.append(ranges[number])
            elif part.start == part.stop:
                self._settled[number] = Answer(b"", version, NOW)
            elif limit is not None and (size := part.stop - part.start) > limit:
                error = StoreError(f"{describe(key)} has {size} bytes; the limit is {limit}")
                self._settled[number] = Answer.failed(error)
            else:
                pinned.append((key, id(version), part.start, part.stop, number, version))
        self._merge(sorted(pinned), splits)

    def deal(self, answers: Sequence[Answer]) -> list[Answer]:
        """An answer for each range, given one for each request."""
        dealt = []
        for number, (requests, within) in enumerate(self._places):
            if not requests:
                dealt.append(self._settled[number])
            elif len(requests) > 1:
                dealt.append(_joined(answers[requests.start : requests.stop]))
            elif within is None or answers[requests.start].error:
                dealt.append(answers[requests.start])
            else:
                data, stat, true_at, _ = answers[requests.start]
                dealt.append(Answer(memoryview(data)[within], stat, true_at))
        return dealt

    def _merge(self, pinned: list[tuple[str, int, int, int, int, Stat]], splits: bool) -> None:
        first = 0
        while first < len(pinned):
            key, _, start, stop, _, version = pinned[first]
            last = first + 1
            while last < len(pinned):
                other, _, begin, end, _, its_version = pinned[last]
                is_near = begin - stop <= _MERGED_GAP_BYTES and end - start <= LARGEST_REQUEST_BYTES
                if not (is_near and other == key and its_version is version):
                    break
                stop, last = max(stop, end), last + 1
            is_shared = last - first > 1
            step = LARGEST_REQUEST_BYTES if splits and not is_shared else stop - start
            before = len(self.requests)
            for at in range(start, stop, step):
                part = slice(at, min(at + step, stop))
                # A server that knows no ranges can still give a whole object.
                is_whole = part == slice(0, version.size)
                self.requests.append(ByteRange(key, None if is_whole else part, version))
            requests = range(before, len(self.requests))
            for _, _, begin, end, number, _ in pinned[first:last]:
                within = slice(begin - start, end - start) if is_shared else None
                self._places[number] = requests, within
            first = last


def _joined(answers: Sequence[Answer]) -> Answer:
    if failed := next((answer for answer in answers if answer.error), None):
        return failed
    data = b"".join([answer.data for answer in answers])
    return Answer(data, answers[0].stat, min(answer.true_at for answer in answers))
