"""`fsmount demo`, and each thing that it says to try."""

import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import zarr
from PIL import Image

from fsmount import mount_table
from fsmount.cli.demo.tour import TOUR
from tests.support.mounts import COMMAND, fsmount
from tests.support.needs import long_only, require
from tests.support.programs.sandbox import Sandbox
from tests.support.view_oracle import downsample


class Demo:
    def __init__(self, home):
        self.folder, self.point = home / "my demo", home / "my demo/mount"
        self.env = os.environ | {"XDG_STATE_HOME": str(home / "state")}
        self.env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env["PYTHONPATH"] = str(Path(__file__).parents[2])

    def start(self):
        return fsmount("demo", self.folder, env=self.env).stdout

    def shell(self, command):
        command = command.replace("fsmount ", f"{shlex.join(COMMAND)} ")
        return subprocess.check_output(
            ["sh", "-c", f"cd {shlex.quote(str(self.point))} && {command}"],
            env=self.env,
            text=True,
            timeout=120,
        )

    def stored(self, path):
        return zarr.open_array(self.folder / "samples" / path, mode="r")[...]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    require(os.access("/dev/fuse", os.R_OK | os.W_OK), "/dev/fuse")
    demo = Demo(tmp_path_factory.mktemp("demo"))
    try:
        demo.printed = demo.start()
        yield demo
    finally:
        fsmount("unmount", demo.point, check=False)


def suggestion(demo, word):
    (command,) = (line.strip() for line in TOUR.splitlines() if line[0] == " " and word in line)
    assert f"    {command}\n" in demo.printed
    return command


def open_suggested(demo, imagej, word):
    return imagej.open(demo.point / suggestion(demo, word).removeprefix("imagej "))


def test_the_volume(demo, imagej):
    facts = open_suggested(demo, imagej, "organoid.tif")
    assert [facts[name] for name in ("channels", "slices", "label")] == [2, 96, "nuclei"]
    assert [facts[name] for name in ("pixel_width", "pixel_depth", "unit")] == [0.5, 1, "micron"]
    assert facts["colours"] == "00A0FF:100.0:2500.0 FF9000:100.0:2500.0"
    np.testing.assert_array_equal(imagej.plane(2 * 48 + 1), demo.stored("organoid/0")[1, 48])


def test_the_projection(demo, imagej):
    open_suggested(demo, imagej, "project_")
    np.testing.assert_array_equal(imagej.plane(0), demo.stored("organoid/0")[0].max(0))


def test_the_side_view(demo, imagej):
    facts = open_suggested(demo, imagej, "transpose_")
    assert [facts[f"pixel_{side}"] for side in ("width", "height", "depth")] == [1, 1, 1]
    side = downsample(demo.stored("organoid/0")[1], [1, 2, 2], "mean")[:, 66].astype(float)
    np.testing.assert_array_equal(imagej.plane(0), np.rint((side - 100) * 255 / 1900).clip(0, 255))


def test_the_labels(demo, imagej):
    open_suggested(demo, imagej, "labels/cells")
    ids = demo.stored("organoid/labels/cells/0")[...]
    labels = np.searchsorted(np.unique(ids), ids[48])
    assert len(np.unique(labels)) > 30
    np.testing.assert_array_equal(imagej.plane(48), labels)
    assert "relabel" in os.listdir(demo.point / "organoid/labels/cells")


def test_the_commands(demo):
    assert "data.tif" in demo.shell(suggestion(demo, "ls -lh"))
    assert (
        int(demo.shell(suggestion(demo, "import numpy"))) == demo.stored("organoid/0")[0, 48].max()
    )
    assert "2 x 16 x 128 x 128" in demo.shell(suggestion(demo, "explain organoid/"))


def test_imagej_opens_each_suggestion_on_something_to_see(demo, imagej):
    for path in re.findall(r"(?m)^    imagej (.*)", TOUR):
        imagej.open(demo.point / path)
        first, brightest = imagej.plane(0), imagej.planes().max()
        assert (first > brightest / 4).mean() > 0.01, path


def test_saving(demo):
    image = demo.stored("organoid/0")
    demo.shell(suggestion(demo, "labels/bright"))
    np.testing.assert_array_equal(demo.stored("organoid/labels/bright/0")[0], image[0] > 999)
    assert "/organoid/labels/bright.npy" in demo.shell(suggestion(demo, "undo"))
    assert not (demo.folder / "samples/organoid/labels/bright").exists()
    demo.shell(suggestion(demo, "notes.txt"))
    assert "uint16" in (demo.point / "organoid/notes.txt").read_text()
    assert "zarr.json" in demo.shell(suggestion(demo, "small"))
    np.testing.assert_array_equal(demo.stored("small/0"), downsample(image, [1, 4, 4, 4], "mean"))
    np.testing.assert_array_equal(demo.stored("organoid/0"), image)


def test_the_table(demo, imagej):
    rows = pq.read_table(demo.folder / "samples/shapes").to_pylist()
    first = {row["label"]: row["id"] for row in reversed(rows)}
    assert f'id,label,size\n{first["cross"]},"cross",' in demo.shell(suggestion(demo, "where_"))
    assert demo.shell(suggestion(demo, "by_label")).startswith(f"{first['circle']:04}.png\n")
    assert open_suggested(demo, imagej, "row_0-500")["slices"] == 500
    np.testing.assert_array_equal(imagej.plane(499), Image.open(io.BytesIO(rows[499]["image"])))
    assert len(demo.shell(suggestion(demo, "append")).split()) == 5
    assert pq.read_table(demo.folder / "samples/shapes").to_pylist() == rows + rows[:10]


def test_running_it_again_while_mounted_and_after_a_crash(demo):
    daemon = psutil.Process(mount_table.ask(demo.point, "status", timeout=30)["pid"])
    assert demo.printed.endswith(demo.start())
    daemon.kill()
    with pytest.raises(OSError, match=r"not connected|abort"):
        mount_table.ask(demo.point, "status", timeout=30)
    assert demo.printed.endswith(demo.start())
    assert np.load(demo.point / "organoid/z_0.npy").shape == (2, 256, 256)


def test_the_last_line_unmounts(demo):
    demo.shell(demo.printed.splitlines()[-1])
    assert not mount_table.is_ours(demo.point)


@long_only
def test_an_ordinary_user_with_the_default_folder(tmp_path):
    with Sandbox(tmp_path) as box:
        script = f"{shlex.join(COMMAND)} demo; ls ~/fsmount-demo/mount/organoid.tif"
        assert box.run(script, user="alice").endswith("/alice/fsmount-demo/mount/organoid.tif\n")
