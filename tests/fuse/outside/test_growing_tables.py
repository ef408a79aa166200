"""Opening a table's file while another program adds parts faster than a lookup takes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.tables import write

PARTS = 300


@pytest.mark.parametrize("options", [("ttl=0",), ("ttl=0", "writable")])
def test_every_open_succeeds_and_has_all_earlier_parts(tmp_path, mount, options):
    write(first := tmp_path / "growing/part-000.parquet", {"v": [1]})
    mounted, parts = mount(tmp_path, *options), [first]

    def append():
        for number in range(1, PARTS):
            (part := first.with_name(f"part-{number:03}.parquet")).hardlink_to(first)
            parts.append(part)
            time.sleep(0.003)

    with ThreadPoolExecutor(1) as pool:
        appending, known = pool.submit(append), 0
        while known < PARTS:
            known = PARTS if appending.done() else len(parts)
            header, *rows = (mounted / "growing/data.csv").read_text().splitlines()
            assert (header, set(rows)) == ("v", {"1"})
            assert len(rows) >= known
