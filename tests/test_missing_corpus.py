"""A missing corpus skips its tests on a developer's machine, and fails them in a strict run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HEADER = "import pytest\nfrom tests.support import corpus\n@corpus.needs_corpus\n"
USES = {
    "entries": """\
@pytest.mark.parametrize("entry", corpus.entries("zarr2", "n5"))
def test(entry): pass
""",
    "a path": "def test(): (corpus.ROOT / 'data').read_bytes()",
}


@pytest.mark.parametrize(
    ("use", "manifest", "strict", "outcome"),
    [
        ("entries", None, "", "1 skipped"),
        ("a path", None, "", "1 skipped"),
        ("entries", None, "1", "1 error"),
        ("a path", None, "1", "1 failed"),
        ("entries", "[]", "1", "1 error"),
        ("entries", '[{"family": "n5"}]', "1", "1 error"),
        ("entries", '[{"family": "n5"}, {"family": "zarr2"}]', "1", "2 passed"),
    ],
)
def test_the_outcome(tmp_path, use, manifest, strict, outcome):
    if manifest:
        (tmp_path / "manifest.json").write_text(manifest)
    (tmp_path / "test_it.py").write_text(HEADER + USES[use])
    variables = {
        "FSMOUNT_CORPUS": str(tmp_path),
        "FSMOUNT_TEST_STRICT": strict,
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q"]
    result = subprocess.run(
        command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.stdout.splitlines()[-1].startswith(f"{outcome} in "), result.stdout
