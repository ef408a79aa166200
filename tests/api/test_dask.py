"""A real scheduler and two worker processes, on MinIO."""

import subprocess

import distributed
import numpy as np
import pytest
import tensorstore
import zarr

import fsmount
from tests.support.mounts import COMMAND
from tests.support.saving import create, eventually, noise
from tests.support.servers.cluster import running_cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("dask"), 2) as running:
        yield running


def test_a_dask_array_computes_on_the_workers(cluster, tmp_path):
    create(tmp_path, None, values := noise((10, 40, 50)))
    lazy = fsmount.open(tmp_path)[1:, ::-1].to_dask(chunks=16)
    np.testing.assert_array_equal(cluster[0].compute(lazy.max(0)).result(), values[1:, ::-1].max(0))
    assert fsmount.open(tmp_path).to_dask().sum().compute() == values.sum()


def test_workers_write_unaligned_parts_of_the_same_shards_at_once(cluster, bucket):
    client, weights = cluster[0], noise((240, 64), dtype="float32")
    layout = {"chunks": (16, 16), "shards": (128, 64), "endpoint": bucket.endpoint}
    checkpoint = fsmount.create(f"{bucket.url}/weights", weights.shape, "float32", **layout)

    def save(part, values):
        part[...] = values
        return distributed.get_worker().address

    parts = [(checkpoint[at : at + 7], weights[at : at + 7]) for at in range(0, len(weights), 7)]
    writers = client.gather([client.submit(save, *part) for part in parts])
    assert len(set(writers)) == 2
    np.testing.assert_array_equal(zarr.open_array(bucket.zarr_store("weights"))[...], weights)


def test_a_copy_between_buckets_survives_a_killed_worker(cluster, bucket, s3_proxy):
    (client, workers), values = cluster, noise((64, 128, 128))
    create(bucket.zarr_store("raw"), None, values, chunks=(32, 32, 32))
    chunks_sent = []

    def kill_half_way(method, key):
        if method == "PUT" and "small/c/" in key:
            chunks_sent.append(key)
            if len(chunks_sent) == 16:
                workers[0].kill()

    s3_proxy.fault = kill_half_way
    places = (f"{bucket.url}/raw", f"{bucket.url}/small", "-o", f"endpoint={s3_proxy.url}")
    settings = ("--view", "bin_2", "--chunks", "16", "--scheduler", client.scheduler.address)
    subprocess.run([*COMMAND, "copy", *places, *settings], check=True, timeout=200)
    assert len(set(chunks_sent)) == 32
    eventually(lambda: len(client.nthreads()) == 1)
    expected = tensorstore.downsample(tensorstore.array(values), [2, 2, 2], "mean")
    np.testing.assert_array_equal(zarr.open_array(bucket.zarr_store("small"))[...], expected)
