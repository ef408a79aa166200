"""Each page's Python examples run in order, beside the demo's data."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from fsmount.cli.demo import samples
from fsmount.config.mount_file import plan_mount

ROOT = Path(__file__).parents[1]
FRAMEWORKS = ("pyspark", "tensorflow", "torch")
# Its example is a new format's module, for the source tree.
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if page.name != "architecture.md"]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    pages = [pytest.param(page, id=page.name) for page in PAGES if examples(page, language)]
    return pytest.mark.parametrize("page", pages)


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


@pages_with("toml")
def test_mount_file_examples(page, tmp_path):
    for text in examples(page, "toml"):
        (path := tmp_path / "lab.toml").write_text(text)
        assert plan_mount(str(path), {}).datasets


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
