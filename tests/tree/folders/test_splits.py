"""Hugging Face's splits, beside those that `datasets` finds in the same files."""

import os
import pickle
import random
import shutil

import datasets
import pytest
import yaml
from datasets.data_files import DataFilesDict, get_data_patterns

import fsmount
from fsmount.errors import NoSuchPathError
from fsmount.store.errors import ViewError
from fsmount.store.writing.tables.fitting import MisfitError
from tests.support.folders import Folders
from tests.support.needs import IS_LONG
from tests.support.tables import write

TRAIN, TEST = "data/train-00000-of-00001", "data/test-00000-of-00001"
APPENDED = f"part-at-20250101T000000000000000-{'a' * 16}"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def load(folder, config=None, **settings):
        shutil.rmtree(cache := tmp_path / "cache", ignore_errors=True)
        found = datasets.load_dataset(str(folder), config, cache_dir=str(cache), **settings)
        return {name: rows.to_dict()["v"] for name, rows in found.items()}

    return load


def store(root, *stems):
    """Each file's one row is its name."""
    for stem in stems:
        write(root / f"{stem}.parquet", {"v": [stem]})


def card(root, configs, **fields):
    listed = [
        {"config_name": name, "data_files": [{"split": s, "path": p} for s, p in splits.items()]}
        for name, splits in configs.items()
    ]
    (root / "README.md").write_text(f"---\n{yaml.dump({'configs': listed, **fields})}---\n# Pets")


def splits_in(tree, folder):
    names = [name for name in tree.names(folder) if not name.endswith((".json", ".md", ".parquet"))]
    return {name: tree.column(f"{folder}/{name}") for name in names}


@pytest.mark.parametrize(
    ("folder", "stems"),
    [
        ("data", ["train-00001-of-00002", "train-00000-of-00002", "test-00000-of-00001"]),
        ("data", ["dev-00000-of-00001-9f3a", "test_sft-00000-of-00001-77", "a.b-00000-of-00001"]),
        ("data", ["train-00000-of-00001", "test", "extra-00000-of-00001"]),
        ("data", ["train", "val", "my_eval-1", "contest"]),
        ("", ["training2", "set.dev.0", "valid_1", "testing a"]),
        ("en", ["train-00000-of-00001", "dev-00000-of-00001", "test"]),
        ("", ["squad-train-00000-of-00001", "squad-test-00000-of-00001"]),
        ("", ["train", "unlabelled"]),
    ],
)
def test_names_give_the_splits_that_datasets_finds(root, tree, load, folder, stems):
    store(root, *(f"{folder}/{stem}".lstrip("/") for stem in stems))
    assert splits_in(tree, folder) == load(root)
    with pytest.raises(NoSuchPathError):
        tree.node(f"{folder}/data.csv")


@pytest.mark.parametrize("seed", range(400 if IS_LONG else 10))
def test_random_names_beside_datasets(root, tree, seed):
    chance = random.Random(seed)
    words = ["train", "training", "val", "dev", "test", "eval", "Test", "trains", "x", "latest"]

    def stem():
        name = chance.choice("-._ 3").join(chance.sample(words, chance.choice([1, 1, 2])))
        is_sharded = seed % 2 and not set(name) & set("- ") and chance.random() < 0.7
        return name + (
            chance.choice(["", "-ab12"]).join(["-00000-of-00002", ""]) * bool(is_sharded)
        )

    store(root / "data", *{stem() for _ in range(4)})
    patterns = get_data_patterns(str(root))
    for split, files in DataFilesDict.from_patterns(patterns, str(root)).items():
        expected = {os.path.basename(file).removesuffix(".parquet") for file in files}
        folder = "data" if patterns[split] == ["**"] else f"data/{split}"
        assert set(tree.column(folder)) == expected


def test_splits_are_apart_as_the_source_and_in_python(root):
    store(root, TRAIN, TEST)
    for group in (fsmount.open(root)["data"], fsmount.open(root / "data")):
        assert list(group) == ["test", "train"]
        assert pickle.loads(pickle.dumps(group["train"]))[:]["v"].tolist() == [TRAIN]
    assert len(fsmount.open(root, f"{TEST}.parquet")) == 1


def test_a_folder_with_one_split_is_still_a_table(root, tree):
    store(root, TRAIN, f"data/{APPENDED}", "beam/out-00000-of-00002", "beam/out-00001-of-00002")
    assert tree.column("data") == [TRAIN, f"data/{APPENDED}"]
    assert "train" in tree.names("data")
    assert tree.column("data/train") == [TRAIN]
    assert len(tree.column("beam")) == 2
    with pytest.raises(ViewError):
        tree.node("beam/out")


def test_a_folder_that_names_a_split_holds_only_that_one(root, tree, load):
    store(root, "train/0", "train/val_like", "test/0")
    assert splits_in(tree, "") == load(root)
    assert "train" not in tree.names("train")


def test_what_is_in_no_split_stays_listed(root, tree):
    store(root, TRAIN, TEST, f"data/{APPENDED}")
    assert tree.names("data") == ["info.json", f"{APPENDED}.parquet", "test", "train"]
    assert "is in no split" in tree.info("data")["notes"][0]
    for name in ("X_train", "X_test", "y_train", "y_test"):
        write(root / f"fit/{name}.parquet", {name[0]: [1]})
    assert "y_train.parquet" in tree.names("fit")
    assert "X_train.parquet, y_train.parquet" in tree.info("fit/train")["error"]


def test_splits_within_partitions(root, tree):
    store(root, "t/k=1/train", "t/k=1/test", "t/k=2/train")
    assert tree.column("t/train", "k") == [1, 2]
    tree.append("t/test", "v,k\nnew,2\n")
    assert tree.column("t/test") == ["t/k=1/test", "new"]
    assert tree.column("t/k=2/test") == ["new"]
    store(root, "u/k=1/train/0", "u/k=1/test/0")
    assert tree.column("u/train") == ["u/k=1/train/0"]
    with pytest.raises(MisfitError, match="append in one such as k=1/test/"):
        tree.append("u/test", "v,k\nnew,1\n")


def test_a_card_overrules_the_names(root, tree, load, engine):
    store(root, "data/b", "data/a", "data/train", "data/c1", "data/c2")
    card(root, {"default": {"fit": ["data/b.parquet", "data/a.*"], "held": "**/[ct]*"}})
    assert splits_in(tree, "data") == splits_in(Folders(root / "data", engine), "") == load(root)


def test_configs_that_share_a_folder_have_a_folder_each(root, tree, load):
    store(root, "data/en_train", "data/en_test", "data/fr_train", "de/train", "de/test")
    english = {"train": "data/en_train*", "test": "data/en_test*"}
    german = {"train": "de/train*", "test": "de/test*"}
    others = {"fr": {"train": "data/fr_*"}, "de": german, "all": {"train": "*/*.parquet"}}
    card(root, {"default": english, **others})
    assert tree.names("data") == ["default", "fr", "info.json", "test", "train"]
    for config, folder in (("default", "data/default"), ("fr", "data/fr"), ("de", "de")):
        assert splits_in(tree, folder) == load(root, config)
    assert tree.column("data/train") == ["data/en_train"]


def test_a_configs_shards_stay_apart_without_their_card(root, tree):
    names = ["auxiliary", "dev", "validation"]
    store(root, *(f"law/{name}-00000-of-00001" for name in names))
    assert splits_in(tree, "law") == {name: [f"law/{name}-00000-of-00001"] for name in names}


def test_a_cards_class_names_count(root, tree, tmp_path):
    for split in ("train", "test"):
        write(root / f"data/{split}.parquet", {"v": [1, 0, 1]})
    features = [{"name": "v", "dtype": {"class_label": {"names": {"0": "dog", "1": "cat"}}}}]
    card(root, {"default": {"train": "data/train*"}}, dataset_info={"features": features})
    builder = datasets.load_dataset_builder(str(root), cache_dir=str(tmp_path / "cache"))
    assert tree.info("data/train")["schema"][0]["classes"] == builder.info.features["v"].names
    assert tree.column("data/train/where_v_eq_cat") == [1, 1]


def test_a_card_that_cannot_be_read_gives_no_table(root, tree):
    store(root, "data/a", "data/b")
    (root / "README.md").write_text("---\nconfigs: [\n---\n")
    assert "README.md: its YAML is invalid" in tree.info("data")["error"]
    assert tree.column("data/a.parquet") == ["data/a"]
    doubling = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    (root / "README.md").write_text(f"---\na0: &a0 x\n{doubling}configs: *a40\n---\n")
    assert "aliases stand for too much" in tree.info("data")["error"]
    (root / "README.md").write_text("---\nconfigs:\n- en\n---\n")
    assert tree.column("data") == ["data/a", "data/b"]


@pytest.mark.parametrize(
    ("stems", "folder", "patterns"),
    [
        ([f"{TRAIN}-9f3a", TEST], "data/train", None),
        ([TRAIN], "data", None),
        (["train", "test"], "train", None),
        (["train/0", "test/0"], "train", None),
        ([TRAIN, TEST], "data/train", {"train": "data/train-*", "test": "data/test-*"}),
        (["a/x", "b/x"], "a", {"train": "a/x*.parquet", "test": "b/*"}),
    ],
)
def test_appended_rows_stay_in_their_split(root, tree, load, stems, folder, patterns):
    store(root, *stems)
    if patterns:
        card(root, {"default": patterns})
    for text in ("one", "two"):
        tree.append(folder, f"v\n{text}\n")
    found = load(root)
    assert found.pop("train") == tree.column(folder) == [stems[0], "one", "two"]
    assert [*found.values()] == [[stem] for stem in stems[1:]]


def test_the_same_file_can_be_sent_to_two_splits(root, tree):
    store(root, TRAIN, TEST)
    for split in ("train", "test", "test"):
        tree.append(f"data/{split}", "v\nnew\n", stated_ns=1)
    assert splits_in(tree, "data") == {"test": [TEST, "new"], "train": [TRAIN, "new"]}


def test_rows_that_datasets_would_not_load_are_refused(root, engine, load):
    store(root, TRAIN, TEST)
    tree = Folders(root / "data", engine)
    card(root, {"default": {"train": f"{TRAIN}.parquet", "test": f"{TEST}.parquet"}})
    with pytest.raises(MisfitError, match="out of the split train"):
        tree.append("train", "v\nnew\n")
    counts = {"splits": [{"name": name, "num_examples": 1} for name in ("train", "test")]}
    card(root, {"default": {"train": "data/train-*", "test": "data/test-*"}}, dataset_info=counts)
    with pytest.raises(MisfitError, match="how many rows each split has"):
        tree.append("train", "v\nnew\n")
    assert load(root) == {"train": [TRAIN], "test": [TEST]}
    store(root, f"{TRAIN}_more")
    with pytest.raises(datasets.exceptions.NonMatchingSplitsSizesError):
        load(root)


def test_datasets_reads_a_mounts_splits_and_what_was_appended(root, mount, load):
    features = datasets.Features(
        v=datasets.Value("string"), label=datasets.ClassLabel(names=["dog", "cat"])
    )
    (root / "data").mkdir()
    for stem, texts in ((TRAIN, "abc"), (TEST, "XY")):
        rows = {"v": list(texts), "label": [n % 2 for n in range(len(texts))]}
        datasets.Dataset.from_dict(rows, features).to_parquet(root / f"{stem}.parquet")
    data = mount(root, "writable") / "data"
    assert sorted(os.listdir(data)) == ["info.json", "test", "train"]
    assert (data / "train/cols_v.csv").read_text().split() == ["v", '"a"', '"b"', '"c"']
    (data / "train/append/new.csv").write_text("v,label\nd,1\n")
    (data / "train/notes.txt").write_text("mine")
    assert (data / "train/notes.txt").read_text() == "mine"
    expected = {"train": list("abcd"), "test": list("XY")}
    assert load("arrow", data_files={s: str(data / s / "data.arrow") for s in expected}) == expected
    assert load(root) == expected
    views = ("label_eq_cat", "label_eq_1", "label_ne_dog", "label_in_cat+1")
    files = {f"s{n}": str(data / f"train/where_{view}/data.arrow") for n, view in enumerate(views)}
    assert load("arrow", data_files=files) == {name: ["b", "d"] for name in files}
    shutil.copyfile(root / f"{TEST}.parquet", saved := data / "dev-00000-of-00001.parquet")
    assert set(os.listdir(data)) == {"info.json", "train", "test", "dev", saved.name}
    with pytest.raises(fsmount.UsageError, match="nor one of its classes: dog, cat"):
        fsmount.open(root, "data/test/where_label_eq_cow")
