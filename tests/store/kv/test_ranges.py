"""Merging and splitting ranges, against slices of the objects themselves."""

from hypothesis import given
from hypothesis import strategies as st

from fsmount.store.errors import StoreError
from fsmount.store.kv import ranges
from fsmount.store.kv.ranges import Plan
from fsmount.store.kv.values import Answer, ByteRange, Stat

OBJECTS = {key: bytes((n * 7 + ord(key)) % 251 for n in range(5000)) for key in "ab"}
STATS = {key: Stat(len(data), key, 0) for key, data in OBJECTS.items()}
ends = st.integers(0, 5000)


def pinned(key, start, stop):
    return ByteRange(key, slice(start, stop), STATS[key])


def answer(asked):
    return Answer(OBJECTS[asked.key][asked.part or slice(None)], STATS[asked.key], 0)


def spans(plan):
    return [(key, part and (part.start, part.stop)) for key, part, _ in plan.requests]


@given(st.lists(st.tuples(st.sampled_from("ab"), ends, ends, st.booleans())), st.booleans())
def test_every_range_gets_its_own_bytes(wanted, splits):
    asked = [pinned(k, *sorted(pair)) if is_part else ByteRange(k) for k, *pair, is_part in wanted]
    largest, ranges.LARGEST_REQUEST_BYTES = ranges.LARGEST_REQUEST_BYTES, 700
    try:
        plan = Plan(asked, None, str, splits=splits)
    finally:
        ranges.LARGEST_REQUEST_BYTES = largest
    dealt = plan.deal(list(map(answer, plan.requests)))
    assert [bytes(each.data) for each in dealt] == [answer(each).data for each in asked]


def test_only_near_neighbours_in_one_version_share_a_request():
    later = ByteRange("a", slice(300, 400), Stat(5000, "later", 0))
    asked = [pinned("a", 200, 300), pinned("b", 100, 200), pinned("a", 0, 100), later]
    plan = Plan([*asked, pinned("a", 2000, 2100)], None, str, splits=True)
    assert sorted(spans(plan)) == [
        *(("a", (0, 300)), ("a", (300, 400)), ("a", (2000, 2100))),
        ("b", (100, 200)),
    ]


def test_a_failed_request_or_a_range_over_the_limit_fails_only_its_own():
    plan = Plan(
        [pinned("a", 0, 10), pinned("a", 10, 999), pinned("b", 0, 9)], 100, str, splits=True
    )
    assert spans(plan) == [("a", (0, 10)), ("b", (0, 9))]
    fine, large, failed = plan.deal([answer(plan.requests[0]), Answer.failed(StoreError("down"))])
    assert fine.data == OBJECTS["a"][:10]
    assert (str(large.error), str(failed.error)) == ("a has 989 bytes; the limit is 100", "down")
