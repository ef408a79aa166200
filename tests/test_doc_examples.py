"""Each page's Python examples run in order, beside the demo's data."""

import importlib.util
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fsmount.cli.demo import samples
from fsmount.config.mount_file import plan_mount
from tests.support import mounts
from tests.support.saving import noise

ROOT = Path(__file__).parents[1]
FRAMEWORKS = ("pyspark", "tensorflow", "torch")
PAGES = sorted(ROOT.glob("docs/*.md"))
RECIPES = ROOT / "docs/architecture.md"


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    pages = [page for page in PAGES if page != RECIPES and examples(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    samples.create(folder := tmp_path_factory.mktemp("examples") / "demo")
    return folder


@pages_with("python")
def test_python_examples(page, demo, monkeypatch):
    """`scripts/test --all` runs this in two environments, which between them have every extra."""
    monkeypatch.chdir(demo)
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    absent = [name for name in FRAMEWORKS if not importlib.util.find_spec(name)]
    names = {}
    for code in examples(page, "python"):
        if not any(name in code for name in absent):
            exec(compile(code, page.name, "exec"), names)
    assert "fsmount" in names


def test_the_recipes_work_together_in_a_mount(mount, tmp_path, monkeypatch):
    """They change the lists of formats, drivers and views, so they get a program of their own."""
    values, stored = noise((3, 40, 50)), tmp_path / "source/stack"
    stored.mkdir(parents=True)
    (stored / "planes.json").write_text('{"shape": [3, 40, 50]}')
    for z in range(2):
        values[z].tofile(stored / f"{z}.bin")
    values[2] = 0
    recipes = examples(RECIPES, "python")
    assert len(recipes) == 3
    program = "\n".join([*recipes, "from fsmount.__main__ import main", "main()"])
    monkeypatch.setattr(mounts, "COMMAND", [sys.executable, "-c", program])
    folder = mount(stored.parent, "writable") / "stack"

    np.testing.assert_array_equal(np.load(folder / "data.npy"), values)
    assert "data.pgm" in os.listdir(folder / "z_1")
    assert "data.pgm" not in os.listdir(folder)
    np.testing.assert_array_equal(Image.open(folder / "z_1.pgm"), values[1])
    for limit in (100, 20_000):
        image = Image.open(folder / f"z_0/above_{limit}/exact_uint16/data.pgm")
        np.testing.assert_array_equal(image, 255 * (values[0] > limit))
    (folder / "z_2/data.pgm").write_bytes((folder / "z_0/data.pgm").read_bytes())
    assert (stored / "2.bin").read_bytes() == values[0].tobytes()


@pages_with("toml")
def test_mount_file_examples(page, tmp_path):
    for text in examples(page, "toml"):
        (path := tmp_path / "lab.toml").write_text(text)
        assert plan_mount(str(path), {}).datasets


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("[CR]*.md")), *PAGES], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
