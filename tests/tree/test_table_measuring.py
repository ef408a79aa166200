"""Which rendered files are listed, and how the wait for their sizes begins and ends."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fsmount.formats.tables.lines import Csv
from fsmount.store.errors import CancelledError
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.jobs import Job, WouldBlock
from tests.support.large_tables import mixed_rows
from tests.support.tables import every_type, write
from tests.support.unmounted import Tree, new_engine

ALL = ["data.csv", "data.jsonl", "data.arrow", "data.tar", "data.parquet", "data.xlsx"]


@pytest.fixture
def tree(tmp_path):
    with new_engine(tmp_path / "state", memory=256 * MIB) as engine:
        yield lambda source: Tree(source, engine)


@pytest.fixture
def rendered(monkeypatch):
    """The first row of each piece of CSV that has been rendered."""
    firsts, render = [], Csv.render

    def counting(self, rows, first_row):
        firsts.append(first_row)
        return render(self, rows, first_row)

    monkeypatch.setattr(Csv, "render", counting)
    return firsts


def listed(tree, folder=""):
    return [name for name, _ in tree.node(folder).entries() if name.startswith("data.")]


def test_the_slowest_formats_are_unlisted_first_and_still_open(tree, tmp_path):
    write(path := tmp_path / "t.parquet", {"x": np.zeros(8_000_000)})
    table = tree(path)
    assert listed(table) == ["data.csv", "data.arrow", "data.tar"]
    (note,) = json.loads(table.read("info.json"))["notes"]
    assert note.endswith("open by name: data.jsonl, data.parquet")
    assert table.node("data.jsonl").size_nowait() is None
    assert listed(table, "rows_0-1000") == listed(table, "shard_1of8") == ALL


def test_many_columns_in_many_row_groups_unlist_a_small_table(tree, tmp_path):
    columns = {f"c{number}": range(40) for number in range(1000)}
    write(path := tmp_path / "t.parquet", columns, row_group_size=1)
    assert listed(table := tree(path)) == []
    assert listed(table, "cols_c1+c2") == ALL
    assert table.read("rows_39-40/cols_c1/data.csv") == b"c1\n39\n"


def test_listing_a_filter_reads_no_rows(tree, tmp_path, web):
    write(tmp_path / "t.parquet", mixed_rows(1000), row_group_size=100)
    table = tree(f"{web.url}/t.parquet")
    web.requests.clear()
    assert listed(table, "where_count_gt_5/shuffle_1/shard_0of2") == ALL
    assert not web.requests


def test_a_tar_is_measured_exactly_without_being_rendered(tree, tmp_path):
    write(path := tmp_path / "t.parquet", every_type())
    table = tree(path)
    assert table.node("data.tar").content().size == len(table.read("data.tar"))


def test_measuring_stops_with_its_caller_and_the_next_carries_on(tree, tmp_path, rendered):
    write(path := tmp_path / "t.parquet", {"n": range(100)}, row_group_size=1)
    table = tree(path)
    with pytest.raises(CancelledError):
        Job(is_wanted=lambda: len(rendered) < 10).run(table.node("data.csv").content)
    assert 10 <= len(rendered) < 100
    assert table.node("data.csv").size_nowait() is None
    assert table.read("data.csv").split() == [b"n", *(b"%d" % n for n in range(100))]
    assert sorted(rendered) == list(range(100))


def test_a_job_that_may_not_wait_measures_nothing(tree, tmp_path, rendered):
    write(path := tmp_path / "t.parquet", {"n": [1]})
    file = tree(path).node("data.csv")
    with pytest.raises(WouldBlock):
        Job(may_wait=False).run(file.content)
    assert not rendered
    assert file.content() is Job(may_wait=False).run(file.content)


def test_every_stat_waits_past_the_timeout_while_measuring_moves(mount, tmp_path, web):
    """Eight row groups are fetched at a time, so this takes at least twice the timeout."""
    pq.write_table(pa.table({"n": range(160)}), tmp_path / "t.parquet", row_group_size=1)
    mounted = mount(f"{web.url}/t.parquet", "timeout=2")
    web.delay = 0.2
    with ThreadPoolExecutor(3) as pool:
        sizes = set(pool.map(lambda _: (mounted / "data.csv").stat().st_size, range(3)))
    assert sizes == {len("n\n") + sum(len(f"{n}\n") for n in range(160))}
