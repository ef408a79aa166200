"""fsmount as pip installs it, away from the checkout.

The dependencies are borrowed from this environment. FSMOUNT_TEST_LONG=1 has pip fetch them.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

from fsmount import mount_table
from tests.support.needs import IS_LONG, require

CHECKOUT = Path(__file__).parents[2]
OFFLINE = [] if IS_LONG else ["--no-deps", "--no-build-isolation", "--no-index"]

pytestmark = pytest.mark.timeout(1200 if IS_LONG else 300)


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("route", ["wheel", "git"] if IS_LONG else ["wheel"])
def test_the_demo_and_setup_work(tmp_path, route):
    require(shutil.which("git") and os.access("/dev/fuse", os.W_OK), "git and /dev/fuse")
    copy = tmp_path / "copy"
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    shutil.copytree(CHECKOUT, copy, symlinks=True, ignore=unwanted)
    pip = [sys.executable, "-m", "pip"]
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", *OFFLINE, "-w", tmp_path, copy, cwd=tmp_path)
        (package,) = tmp_path.glob("fsmount-*.whl")
        shutil.rmtree(copy)
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
            run("git", *step, cwd=copy)
        package = f"git+file://{copy}"
    venv.create(tmp_path / "venv", symlinks=True)
    scripts = tmp_path / "venv/bin"
    run(*pip, "--python", scripts / "python", "install", *OFFLINE, package, cwd=tmp_path)
    shutil.rmtree(copy, ignore_errors=True)
    if not IS_LONG:
        (site,) = (tmp_path / "venv").glob("lib/*/site-packages")
        (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    home = tmp_path / "home"
    home.mkdir()
    folders = {
        f"XDG_{name}_HOME": str(home / name) for name in ("CONFIG", "DATA", "STATE", "CACHE")
    }
    inside = {"cwd": home, "HOME": str(home), "XDG_RUNTIME_DIR": str(home), **folders}
    inside["DBUS_SESSION_BUS_ADDRESS"] = ""  # so that setup finds no real user manager to reload
    assert "for mount(8)" in run(scripts / "mount.fsmount", "--help", **inside)
    run(scripts / "fsmount", "setup", "--user", **inside)
    assert str(scripts) in (home / "CONFIG/systemd/user/fsmount@.service").read_text()
    assert len(list((tmp_path / "venv").glob("lib/*/*/fsmount/cli/system/units/**/*.*"))) == 4
    try:
        run(scripts / "fsmount", "demo", home / "demo", **inside)
        (point,) = (m.point for m in mount_table.mounts() if m.point.is_relative_to(home))
        assert np.load(next(point.rglob("data.npy"))).any()
        run(scripts / "fsmount", "unmount", point, **inside)
    finally:
        for entry in mount_table.mounts():
            if entry.point.is_relative_to(home):
                subprocess.run(["fusermount3", "-uz", entry.point], check=False)
