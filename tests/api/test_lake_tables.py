import multiprocessing
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import transforms
from pyiceberg.table import StaticTable

import fsmount
from tests.support import lakes
from tests.support.lakes import ids_in

ROWS = pa.table({"id": [1, 2, 3], "site": ["a", "a", "b/%20 c"]})
SCHEMA = {"id": "int64", "site": str}


def append(destination, *ids, site="c", **options):
    rows = [{"id": number, "site": site} for number in ids]
    return fsmount.write_table(destination, rows, SCHEMA, append=True, **options)


def new_iceberg(tmp_path, *places):
    catalog = lakes.iceberg_catalog(*places or (tmp_path / "catalog.db", tmp_path))
    (table := catalog.create_table("n.t", ROWS.schema)).append(ROWS)
    return table


def ids_in_worker(table):
    return [row["id"] for row in table.rows()]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_and_copies_get_the_version_that_was_opened(tmp_path):
    deltalake.write_deltalake(folder := tmp_path / "t", ROWS, partition_by=["site"])
    table = fsmount.open(folder, "where_site_eq_a").view("where_id_gt_1")
    deltalake.DeltaTable(folder).delete("id = 2")
    assert ids_in_worker(pickle.loads(pickle.dumps(table))) == [2]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(ids_in_worker, [table]).get(120) == [2]
    fsmount.copy(table, tmp_path / "copy")
    assert pq.read_table(tmp_path / "copy").to_pylist() == [{"id": 2, "site": "a"}]


def test_appends_to_delta_follow_its_rules(tmp_path):
    settings = {"delta.columnMapping.mode": "name", "delta.checkpointInterval": "2"}
    deltalake.write_deltalake(tmp_path, ROWS, partition_by=["site"], configuration=settings)
    assert ids_in(append(tmp_path, 4).to_arrow()) == [1, 2, 3, 4]
    deltalake.DeltaTable(tmp_path).alter.add_constraint({"small": "id < 10"})
    append(tmp_path, 5)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(fsmount.Error, match="refuses the rows"):
        append(tmp_path, 6, 10)
    with pytest.raises(fsmount.Error, match="turns into a null"):
        append(tmp_path, 6, site="")
    assert sorted(tmp_path.rglob("*")) == before
    assert ids_in(lakes.read_delta(tmp_path)) == [1, 2, 3, 4, 5]
    assert list(tmp_path.glob("_delta_log/*.checkpoint.parquet"))


def test_delta_with_a_state_dir_that_looks_like_a_url(tmp_path):
    deltalake.write_deltalake(tmp_path / "t", ROWS, partition_by=["site"])
    script = (
        "import sys, fsmount; row = {'id': 4, 'site': 'c'}; schema = {'id': 'int64', 'site': str};"
        "fsmount.write_table('t', [row], schema, append=True, state_dir=sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a%20b[1]"], cwd=tmp_path, check=True)
    assert ids_in(lakes.read_delta(tmp_path / "t")) == [1, 2, 3, 4]


def test_racing_appends_to_delta_all_land(tmp_path):
    deltalake.write_deltalake(tmp_path, ROWS)

    def add(number):
        if number % 2:
            return append(tmp_path, number)
        rows = pa.table({"id": [number], "site": ["c"]})
        return deltalake.write_deltalake(tmp_path, rows, mode="append")

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(add, range(4, 10)))
    assert ids_in(lakes.read_delta(tmp_path)) == [*range(1, 10)]


def test_an_append_to_iceberg_goes_through_its_catalog(tmp_path):
    table = new_iceberg(tmp_path)
    table.update_spec().add_field("id", transforms.BucketTransform(2)).commit()
    assert ids_in(append(tmp_path / "n/t", 4, 5).to_arrow()) == [1, 2, 3, 4, 5]
    assert ids_in(table.refresh().scan().to_arrow()) == [1, 2, 3, 4, 5]
    shutil.copytree(tmp_path / "n/t", tmp_path / "n/copy")
    with pytest.raises(fsmount.Error, match="moved or copied"):
        append(tmp_path / "n/copy", 6)
    (tmp_path / "catalog.db").unlink()
    with pytest.raises(fsmount.Error, match="its catalog would not see one; name its catalog"):
        append(tmp_path / "n/t", 6)


def test_racing_appends_to_a_file_system_table_all_land(tmp_path):
    new_iceberg(tmp_path).transaction().set_properties(
        {"commit.retry.min-wait-ms": "1", "commit.retry.num-retries": "20"}
    ).commit_transaction()
    (tmp_path / "catalog.db").unlink()
    lakes.as_file_system_table(folder := tmp_path / "n/t")
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda number: append(folder, number), [4, 5, 6]))
    assert ids_in(StaticTable.from_metadata(str(folder)).scan().to_arrow()) == [1, 2, 3, 4, 5, 6]


def data_files_asked_for(proxy, read):
    proxy.requests.clear()
    assert read()
    return {key for _, key in proxy.requests if key.endswith(".parquet")}


def test_delta_on_s3(bucket, s3_proxy):
    url, access = f"{bucket.url}/lake/t", lakes.delta_access(bucket.endpoint)
    deltalake.write_deltalake(url, ROWS, partition_by=["site"], storage_options=access)
    ours = {"endpoint": s3_proxy.url}
    view = fsmount.open(url, "where_site_eq_a", **ours)
    (asked,) = data_files_asked_for(s3_proxy, lambda: ids_in(view.to_arrow()) == [1, 2])
    assert asked.startswith("lake/t/site=a/")
    with pytest.raises(fsmount.Error, match=f"inside the Delta table {url}, "):
        fsmount.open(f"{url}/site=a", **ours)

    lost = iter(["lose answer"])
    s3_proxy.fault = lambda how, key: (
        next(lost, None) if (how, key[-6:]) == ("PUT", "1.json") else None
    )
    assert ids_in(append(url, 4, site="d/%20 é", **ours).to_arrow()) == [1, 2, 3, 4]
    assert not list(lost)
    assert ids_in(lakes.read_delta(url, storage_options=access)) == [1, 2, 3, 4]


def test_iceberg_on_s3(bucket, s3_proxy, tmp_path, monkeypatch):
    places = tmp_path / "catalog.db", bucket.url, bucket.endpoint
    table = lakes.iceberg_catalog(*places).create_table("n.t", ROWS.schema)
    with table.update_spec() as spec:
        spec.add_identity("site").add_field("id", transforms.BucketTransform(4))
    table.append(pa.table({"id": range(40), "site": ["a", "b c"] * 20}))
    ours = {"endpoint": s3_proxy.url}
    for view, files in ("where_id_eq_21/cols_id+site/where_site_ne_a", 1), ("where_site_eq_a", 4):
        rows = fsmount.open(bucket.url, f"n/t/{view}", **ours).to_arrow
        assert len(data_files_asked_for(s3_proxy, rows)) == files

    configured = {"lab": lakes.iceberg_properties(*places)}
    monkeypatch.setattr("pyiceberg.catalog._ENV_CONFIG.get_catalog_config", configured.get)
    assert len(append(f"{bucket.url}/n/t", 40, iceberg_catalog="lab", **ours)) == 41
    assert ids_in(table.refresh().scan().to_arrow()) == [*range(41)]
    with pytest.raises(fsmount.Error, match=r"the catalog lab/n\.other does not give it"):
        fsmount.open(bucket.url, "n/t", iceberg_catalog="lab/n.other", **ours)
