"""The table of a save's states, and the stretches of a file that have been written."""

import re
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from fsmount.formats.stretches import Stretches
from fsmount.saving.states import TRANSITIONS, Event, State

spans = st.tuples(st.integers(0, 30), st.integers(0, 30))


def test_the_docs_have_the_very_table():
    text = (Path(__file__).parents[2] / "docs/saving.md").read_text()
    lines = re.search(r"(?m)^\| State \| write .*\n(\|.*\n)+", text)[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    documented = {
        (State(row[0]), Event(event)): State(after)
        for row in rows
        for event, after in zip(header[1:], row[1:], strict=True)
        if after
    }
    assert documented == TRANSITIONS


def test_nothing_that_was_spoiled_or_dropped_can_come_to_be_saved():
    lost = {State.SPOILED, State.DROPPED}
    assert {after for (state, _), after in TRANSITIONS.items() if state in lost} == lost


@given(st.lists(spans, max_size=6), st.integers(0, 30), spans)
def test_stretches_agree_with_a_set(added, size, asked):
    stretches, present = Stretches(), set()
    for start, stop in added:
        stretches.add(start, stop)
        present |= set(range(start, min(stop, size)))
    stretches.cut_at(size)
    assert [at for span in stretches for at in span] == sorted(present)
    gaps = stretches.gaps(*asked)
    assert all(gaps)
    assert [at for span in gaps for at in span] == sorted(set(range(*asked)) - present)
    within = stretches.within(*asked)
    assert all(within)
    assert [at for span in within for at in span] == sorted(set(range(*asked)) & present)
