"""Real DataLoaders, workers and process groups."""

import json
import multiprocessing
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import fsmount
from fsmount.cli.demo import shapes
from tests.support.needs import long_only
from tests.support.tables import write
from tests.support.training import as_example, batch_ids, ids, joined, numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
torch.set_num_threads(1)


@pytest.fixture(scope="module")
def demo_table(tmp_path_factory):
    shapes.write(folder := tmp_path_factory.mktemp("demo") / "shapes")
    return fsmount.open(folder)


def new_model():
    torch.manual_seed(0)
    features = [nn.Conv2d(1, 8, 5, 2), nn.BatchNorm2d(8), nn.ReLU()]
    features += [nn.Conv2d(8, 24, 5, 2), nn.BatchNorm2d(24), nn.ReLU(), nn.AdaptiveMaxPool2d(1)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(24, 4))


def train(model, table, epochs, **loading):
    """The ids that each epoch gave."""
    dataset = table.to_torch(32, shuffle=True, transform=as_example)
    loader, seen = DataLoader(dataset, batch_size=None, num_workers=2, **loading), []
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        seen.append([])
        for batch in loader:
            seen[-1] += batch["id"].tolist()
            model.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            for parameter in model.parameters():  # torch.optim takes seconds to import
                if dist.is_initialized():
                    dist.all_reduce(parameter.grad)
                parameter.data -= 0.1 * parameter.grad
    return seen


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=long_only)])
def test_a_model_learns_the_demo_table(demo_table, method):
    model, training = new_model(), demo_table.view("split_id_0-80")
    loading = {"multiprocessing_context": method, "persistent_workers": True}
    first, second, third = train(model, training, 3, **loading)
    assert first != second != third
    assert sorted(first) == sorted(second) == sorted(third) == ids(training.view("cols_id"))
    (held_out,) = demo_table.view("split_id_80-100").to_torch(2000, transform=as_example)
    assert (model(held_out["image"]).argmax(1) == held_out["label"]).float().mean() > 0.9


def run_rank(table, too_early, rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    with pytest.raises(fsmount.UsageError, match="after init_process_group"):
        iter(too_early)
    model = new_model()
    seen = train(model, table, 2)
    (folder / f"{rank}.json").write_text(json.dumps([seen, model[-1].weight.tolist()]))
    dist.destroy_process_group()


def test_two_ranks_see_every_row_once_an_epoch(demo_table, tmp_path):
    # One row over a whole number of batches: a rank with a step too few would hang the other.
    table = demo_table.view("rows_0-641")
    context, too_early = multiprocessing.get_context("fork"), table.to_torch(32)
    ranks = [context.Process(target=run_rank, args=(table, too_early, n, tmp_path)) for n in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]
    (first, weights), (second, same_weights) = (
        json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)
    )
    assert weights == same_weights
    for epoch in (0, 1):
        assert sorted(first[epoch] + second[epoch]) == list(range(641))
    assert set(first[0]) != set(first[1])


def load(dataset, workers):
    return batch_ids(DataLoader(dataset, batch_size=None, num_workers=workers))


@pytest.mark.parametrize(("workers", "later_workers"), [(2, 2), (3, 0), (0, 2)])
def test_resuming_gives_the_rest_of_the_epoch(tmp_path, workers, later_workers):
    table = numbered(tmp_path, 201)

    def restart(checkpoint=None):
        dataset = table.to_torch(8, shuffle=True, seed=3, rank=1, ranks=2)
        if checkpoint:
            dataset.resume(json.loads(json.dumps(checkpoint)))
        dataset.set_epoch(4)
        return dataset

    whole = load(dataset := restart(), workers)
    assert len(whole) == len(dataset) == 13
    for used, loading, rest in [(5, later_workers, whole[5:]), (4, 0, whole[9:]), (4, 0, [])]:
        dataset = restart(dataset.checkpoint(used))
        assert load(dataset, loading) == rest
    dataset.set_epoch(5)
    expected = table.rows(epochs=range(5, 6), shuffle=True, seed=3, rank=1, ranks=2)
    assert joined(load(dataset, 0)) == ids(expected)


def test_a_checkpoint_of_something_else_is_refused(tmp_path):
    table = numbered(tmp_path, 20)
    checkpoint = table.to_torch(4).checkpoint(2)
    for other, changes, cause in [
        (table.to_torch(5), {}, "batch_size 4, but the dataset has 5"),
        (table.view("rows_1-").to_torch(4), {}, "rows 20"),
        (table.to_torch(4, rank=0, ranks=2), {}, "ranks 1"),
        (table.to_torch(4), {"version": 2}, "version 2"),
        (table.to_torch(4), {"batches": 6}, "past the end"),
    ]:
        with pytest.raises(fsmount.UsageError, match=cause):
            other.resume(checkpoint | changes)
    with pytest.raises(fsmount.UsageError, match="this pass has 5 batches"):
        table.to_torch(4).checkpoint(6)
    with pytest.raises(fsmount.UsageError, match="both rank and ranks"):
        table.to_torch(4, ranks=2)


def test_what_no_tensor_holds_stays_a_list(tmp_path):
    times = np.array([1, 2], "M8[ms]")
    write(path := tmp_path / "t.parquet", {"t": times, "n": [1, None], "s": ["a", "b"]})
    (batch,) = fsmount.open(path).to_torch(2)
    assert (batch["t"].tolist(), batch["n"], batch["s"]) == ([1, 2], [1, None], ["a", "b"])
    views = {"transform": lambda row: {"x": np.arange(3, dtype=">u2")[::-1]}}
    (batch,) = fsmount.open(path).to_torch(2, **views)
    assert batch["x"].tolist() == [[2, 1, 0]] * 2


def test_a_table_is_a_dataset_for_samplers(demo_table):
    loader = DataLoader(demo_table, batch_size=2, sampler=[1999, 3, 700], num_workers=2)
    first, second = loader
    assert batch_ids([first, second]) == [[1999, 3], [700]]
    assert np.array_equal(first["image"][1], demo_table[3]["image"])


def test_forked_workers_read_a_mixture_from_s3(bucket, tmp_path):
    numbered(tmp_path / "a", 60)
    bucket.upload(tmp_path / "a", "a")
    remote = fsmount.open(f"{bucket.url}/a", endpoint=bucket.endpoint)
    mixture = fsmount.mix([remote, numbered(tmp_path / "b", 10, first=100)], [3, 1], rows=80)
    found = joined(load(mixture.to_torch(8, shuffle=True), 2))
    assert sorted(found) == sorted([*range(60), *range(100, 110), *range(100, 110)])
