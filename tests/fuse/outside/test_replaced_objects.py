"""Another program replaces an object that the mount has listed, long before `ttl` has passed."""

import errno
import io
import os

import obstore
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from obstore.store import LocalStore

from tests.support.servers import s3


def parquet(*values):
    pq.write_table(pa.table({"v": values}), file := io.BytesIO())
    return file.getvalue()


OLD, NEW = parquet(1), parquet(22, 33)
CSV = b"v\n22\n33\n"
# The old object, the new one, the file that shows them, and what it must come to hold.
CASES = {
    "plain file": ("a/notes.bin", "a/notes.bin", "a/notes.bin", NEW),
    "table of one file": ("b/t.parquet", "b/t.parquet", "b/t.parquet/data.csv", CSV),
    "part": ("c/part-0.parquet", "c/part-0.parquet", "c/data.csv", CSV),
    "part under a new name": ("d/part-0.parquet", "d/part-1.parquet", "d/data.csv", CSV),
    "partition": (
        *("e/k=1/j=2/part-0.parquet", "e/k=3/j=4/part-0.parquet"),
        *("e/data.csv", b"v,k,j\n22,3,4\n33,3,4\n"),
    ),
    "view": ("f/part-0.parquet", "f/part-0.parquet", "f/rows_0-1/data.csv", b"v\n22\n"),
}


@pytest.fixture(scope="module", params=["local", "minio", "disk cache"])
def served(request, module_mount, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replaced")
    objects, source, options = LocalStore(folder), folder, ["ttl=3600"]
    if request.param != "local":
        bucket = s3.Bucket(endpoint := request.getfixturevalue("s3_endpoint"))
        objects, source = bucket.objects(), bucket.url
        options.append(f"endpoint={endpoint},region={s3.REGION}")
    if request.param == "disk cache":
        options.append(f"cache_dir={folder}")
    for old, *_ in CASES.values():
        obstore.put(objects, old, OLD)
    return objects, module_mount(source, *options)


@pytest.mark.parametrize("case", CASES)
def test_only_the_read_that_finds_out_fails(served, case):
    (objects, mounted), (old, new, file, expected) = served, CASES[case]
    assert (mounted / file).name in os.listdir((mounted / file).parent)
    obstore.delete(objects, old)
    obstore.put(objects, new, NEW)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        (mounted / file).read_bytes()
    assert (mounted / file).read_bytes() == expected
