"""A mount's README.txt suggests what suits its data, and every path in it works."""

import os
import shlex

import numpy as np
import pytest
import tifffile
import zarr

from fsmount.tree.root import Root
from tests.support import climate, corpus, tables, volumes
from tests.support.needs import long_only
from tests.support.plates import write_field, write_plate
from tests.support.saving import eventually, noise
from tests.support.servers import s3
from tests.support.servers.web import METADATA
from tests.support.unmounted import Tree


def write_image(folder):
    write_field(folder, noise((2, 6, 8)))
    zarr.create_group(folder / "labels", zarr_format=2, attributes={"labels": ["cells"]})
    ids = noise((6, 8), dtype="uint64") + 10**18
    volumes.ome_image(folder / "labels/cells", [ids], "yx", version=2)


def write_weather(folder):
    dataset = climate.random_dataset(np.random.default_rng(0), "noleap")
    dataset.to_zarr(folder, consolidated=False)


def write_planes(folder):
    folder.mkdir()
    for number in range(3):
        tifffile.imwrite(folder / f"s{number}.tif", noise((6, 8), number))


def write_table(folder):
    tables.write(folder / "part-0.parquet", {"name": ["a", None], "age": [30, 40]})


WRITERS = {
    "it's an image": write_image,
    "plate": lambda folder: write_plate(folder, {"A/1": 2, "B/3": 1}),
    "planes": write_planes,
    "table": write_table,
    "weather": write_weather,
}
ENDINGS = {
    "it's an image": ["views/", "c_DAPI/data.tif", "data.zarr/", "data.h5", "relabel/ids.csv"],
    "plate": ["images/", "overview/", "A/1/0/data.tif"],
    "planes": ["stack/", "s0.tif.views/"],
    "table": ["rows_0-2/data.xlsx", "where_name_notnull/data.parquet", "columns/"],
    "weather": ["bin_time_month/dataset.nc", "dataset.zarr/", "/data.geo.tif", "/data.csv"],
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    for name, write in WRITERS.items():
        write(root / name)
    return root


def paths_in(text):
    return [shlex.split(line)[0] for line in text.splitlines() if line.startswith("    ")]


def readme_of(tree, engine):
    root = Root("it", lambda: tree.top, engine.workers)
    content = root.child(tree.top, "README.txt").content()
    return bytes(content.read(0, content.size, wait=True)).decode()


def assert_all_open(mounted):
    paths = paths_in((mounted / "README.txt").read_text())
    for path in paths:
        assert os.listdir(mounted / path) if path.endswith("/") else (mounted / path).read_bytes()
    return paths


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_source_gets_its_own_suggestions(source, mount, name):
    paths = assert_all_open(mount(source / name))
    for other, endings in ENDINGS.items():
        found = [end for end in endings if any(path.endswith(end) for path in paths)]
        if other == name:
            assert found == endings
        elif other != "it's an image":  # a plate has images too
            assert not set(found) - {"/data.csv"}


def test_a_folder_of_everything_shows_one_of_each(source, mount):
    paths = assert_all_open(mount(source))
    assert {path.partition("/")[0] for path in paths} == set(WRITERS)


def test_it_opens_no_plain_file_and_fetches_no_chunk(source, bucket, s3_proxy, mount):
    bucket.upload(source)
    mounted = mount(bucket.url, f"endpoint={s3_proxy.url},region={s3.REGION}")
    readme = mounted / "README.txt"
    eventually(lambda: {path.split("/")[0] for path in paths_in(readme.read_text())} == {*WRITERS})
    fetched = {key for _, key in s3_proxy.requests if (source / key).is_file()}
    assert {key for key in fetched if not METADATA.search(key)} == {"table/part-0.parquet"}


@long_only
@corpus.needs_corpus
def test_the_paths_exist_for_every_source_of_the_corpus(engine):
    checked = 0
    for source in sorted(
        {entry["source"] for entry in corpus.entries("ome", "zarr2", "zarr3", "n5")}
    ):
        tree = Tree(corpus.ROOT / source, engine)
        for path in paths_in(readme_of(tree, engine)):
            assert tree.node(path), (source, path)
            checked += 1
    assert checked
