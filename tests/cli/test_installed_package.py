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
import zarr

from fsmount import mount_table
from tests.support.needs import IS_LONG, require

CHECKOUT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip"]
OFFLINE = [] if IS_LONG else ["--no-deps", "--no-build-isolation", "--no-index"]

pytestmark = pytest.mark.timeout(1200 if IS_LONG else 300)


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(copy, folder):
    run(*PIP, "wheel", "--no-deps", *OFFLINE, "-w", folder, copy, cwd=folder)
    (built,) = folder.glob("fsmount-*.whl")
    return built


def sdist(copy, folder):
    build = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build, folder, cwd=copy)
    (built,) = folder.glob("fsmount-*.tar.gz")
    return built


def git_url(copy, folder):
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run("git", *step, cwd=copy)
    return f"git+file://{copy}"


class Installation:
    """Its commands run in a home folder that holds a `store.py` of the user's own."""

    def __init__(self, folder, route):
        copy, self.venv, self.home = folder / "copy", folder / "venv", folder / "home"
        unwanted = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info", "*.so")
        shutil.copytree(CHECKOUT, copy, symlinks=True, ignore=unwanted)
        package = route(copy, folder)
        venv.create(self.venv, symlinks=True)
        (site,) = self.venv.glob("lib/*/site-packages")
        if not IS_LONG:
            (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        # Otherwise pip would take the fsmount among the borrowed packages for this one.
        install = ["install", "--ignore-installed", *OFFLINE, package]
        run(*PIP, "--python", self.venv / "bin/python", *install, cwd=folder)
        shutil.rmtree(copy)
        self.home.mkdir()
        (self.home / "store.py").write_text("OWNER = 'the user'\n")

    def run(self, program, *arguments, cwd=None):
        kinds = ("CONFIG", "DATA", "STATE", "CACHE")
        variables = {f"XDG_{kind}_HOME": str(self.home / kind) for kind in kinds}
        variables |= {"HOME": str(self.home), "XDG_RUNTIME_DIR": str(self.home)}
        variables["DBUS_SESSION_BUS_ADDRESS"] = ""  # so that setup finds no real user manager
        return run(self.venv / "bin" / program, *arguments, cwd=cwd or self.home, **variables)

    def mount_points(self):
        return [m.point for m in mount_table.mounts() if m.point.is_relative_to(self.home)]


# Each route compiles the kernel. An sdist's goes through a wheel too, so it covers the most.
@pytest.fixture(scope="module", params=[wheel, sdist, git_url] if IS_LONG else [sdist])
def installed(request, tmp_path_factory):
    require(shutil.which("git") and os.access("/dev/fuse", os.W_OK), "git and /dev/fuse")
    installation = Installation(tmp_path_factory.mktemp("installed"), request.param)
    yield installation
    for point in installation.mount_points():
        subprocess.run(["fusermount3", "-uz", point], check=False)


def test_setup_works(installed):
    assert "for mount(8)" in installed.run("mount.fsmount", "--help")
    installed.run("fsmount", "setup", "--user")
    unit = installed.home / "CONFIG/systemd/user/fsmount@.service"
    assert str(installed.venv / "bin") in unit.read_text()
    assert len(list(installed.venv.glob("lib/*/*/fsmount/cli/installing/units/**/*.*"))) == 4


def test_the_engine_takes_no_name_of_its_own(installed):
    script = "import importlib.util as u; print(u.find_spec('store'), u.find_spec('fsmount.store'))"
    top_level, inside = installed.run("python", "-c", script, cwd=installed.venv).split(" ", 1)
    assert top_level == "None"
    assert str(installed.venv) in inside


def test_python_reads_beside_the_users_store_py(installed):
    zarr.create_array(installed.home / "a.zarr", data=np.arange(5))
    script = "import store, fsmount, numpy; print(store.OWNER, numpy.array(fsmount.open('a.zarr')))"
    assert installed.run("python", "-c", script) == "the user [0 1 2 3 4]\n"


def test_the_demo_mounts_and_imagej_opens_it(installed, imagej):
    installed.run("python", "-m", "fsmount", "demo", installed.home / "demo")
    (point,) = installed.mount_points()
    stored = zarr.open_array(installed.home / "demo/samples/organoid/0", mode="r")
    assert imagej.open(point / "organoid/data.tif")["slices"] == stored.shape[1]
    np.testing.assert_array_equal(imagej.plane(2 * 48 + 1), stored[1, 48])
    installed.run("fsmount", "unmount", point)
    assert not installed.mount_points()
