"""mount(8), fstab, `fsmount setup` and ordinary users, in a sandbox."""

import sys

import pytest

from tests.support.programs.sandbox import Sandbox
from tests.support.servers.web import WebServer
from tests.support.small_store import TEXT, make_store

STORE = "/mnt/data/a.zarr"
SETUP = f"{sys.executable} -m fsmount setup"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("sandbox")) as sandbox:
        make_store(sandbox.data / "a.zarr")
        sandbox.run(f"chmod -R a+rX /mnt/data; mkdir /mnt/m '/mnt/a b'; {SETUP}")
        sandbox.run("mkdir ~/m", user="alice")
        yield sandbox


@pytest.fixture
def box(installed):
    yield installed
    installed.run("umount -a -l -i -c -t fuse.fsmount; : >/etc/fstab; : >/etc/fuse.conf")


@pytest.mark.parametrize("kind", ["fuse.fsmount", "fsmount"])
def test_mount_and_umount(box, kind):
    box.run(f"env -i PYTHONPATH=$PYTHONPATH /bin/mount -t {kind} {STORE} /mnt/m -o ttl=5,relatime")
    assert box.mounts() == [("/mnt/m", STORE)]
    assert box.run("cat /mnt/m/raw/data.raw") == TEXT
    status = box.status("/mnt/m")
    assert status["state_dir"] == "/var/lib/fsmount"
    assert not status["writable"]  # although mount passed rw
    box.run("umount /mnt/m")
    assert box.mounts() == []
    assert box.run(f"cat /proc/{status['pid']}/cmdline || true") == ""


def test_mount_all_twice_also_when_the_table_hides_a_secret(box):
    with WebServer(box.data) as web:
        url = f"{web.url}/a.zarr"
        box.write(
            "/etc/fstab",
            f"{STORE} /mnt/m fuse.fsmount _netdev,nofail,x-systemd.automount,comment=a 0 0\n"
            f"{url}?token=SECRET /mnt/a\\040b fsmount defaults,_netdev,nofail,noatime 0 0\n",
        )
        box.run("mount -a; mount -a")
        assert box.mounts() == [("/mnt/m", STORE), ("/mnt/a b", url)]
        assert box.run("cat /mnt/m/raw/data.raw '/mnt/a b/raw/data.raw'") == TEXT * 2
    again = box.attempt("mount /mnt/m")
    assert (again.returncode, "already mounted" in again.stderr) == (32, True)
    assert len(box.mounts()) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (f"{STORE} /mnt/m -o memroy=1G", "did you mean memory?"),
        (f"{STORE} /mnt/absent", "No such file"),
        ("/mnt/data/absent /mnt/m", "/mnt/data/absent: No such file"),
        (f"{STORE} /mnt/m -o remount", "cannot change"),
    ],
)
def test_a_failure_is_one_line_and_status_32(box, arguments, cause):
    result = box.attempt(f"mount -t fsmount {arguments}")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, cause in line, box.mounts()) == (32, True, [])


def test_fake_and_sloppy(box):
    assert "would be" in box.run(f"mount -f -v -n -s -t fsmount {STORE} /mnt/m -o unheard_of")
    assert box.mounts() == []


def test_mount_fuse3_can_run_the_command_itself(box):
    box.run(f"mount.fuse3 {STORE} /mnt/m -t fuse.fsmount -o _netdev")
    assert box.run("cat /mnt/m/raw/data.raw") == TEXT


def test_a_dead_mount_is_replaced_and_a_frozen_one_can_be_forced_off(box):
    mount = f"mount -t fsmount {STORE} /mnt/m"
    box.run(mount)
    box.run(f"kill -9 {box.status('/mnt/m')['pid']}; while ls /mnt/m; do sleep 0.1; done")
    assert "daemon has died" in box.attempt("fsmount status /mnt/m").stderr
    box.run(mount)
    assert box.mounts() == [("/mnt/m", STORE)]
    pid = box.status("/mnt/m")["pid"]
    box.run(f"kill -STOP {pid}; umount -f -c /mnt/m; kill -CONT {pid}")
    assert box.mounts() == []


def test_unmounting_does_not_wait_for_copies_of_the_mount(box):
    box.run(f"fsmount mount {STORE} /mnt/m; mount --bind /mnt/m '/mnt/a b'; umount '/mnt/a b'")
    assert box.run("cat /mnt/m/raw/data.raw") == TEXT
    with box.start("exec unshare -m sh -c 'echo $$; exec sleep 100'") as container:
        pid = container.stdout.readline().strip()
        result = box.attempt("fsmount unmount /mnt/m")
        box.run(f"kill {pid}")
    assert (result.returncode, "mount namespace" in result.stderr) == (0, True)


def test_an_ordinary_users_mount_is_theirs_alone(box):
    point = "/mnt/home/alice/m"
    box.run(f"fsmount mount {STORE} ~/m", user="alice")
    assert box.run("cat ~/m/raw/data.raw", user="alice") == TEXT
    assert box.run("stat -c %a ~/.local/state/fsmount", user="alice") == "700\n"
    for command, cause in {
        f"cat {point}/raw/data.raw": "Permission denied",
        f"cat {point}/.fsmount/status": "Permission denied",
        f"fsmount status {point}": "another user's mount",
        f"fsmount unmount {point}": "cannot unmount",
    }.items():
        result = box.attempt(command, user="bob")
        assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    assert not box.succeeds(f"umount {point}", user="bob")
    box.run("fsmount unmount ~/m", user="alice")
    assert box.mounts() == []


def test_an_ordinary_user_mounts_from_fstab(box):
    box.write("/etc/fstab", f"{STORE} /mnt/home/alice/m fuse.fsmount user,noauto 0 0\n")
    assert box.run("mount ~/m; cat ~/m/raw/data.raw; umount ~/m", user="alice") == TEXT
    assert box.mounts() == []


def test_allow_other_needs_permission_and_keeps_to_the_modes(box):
    mount = f"fsmount mount {STORE} ~/m -o allow_other,umask=027,gid=$(id -g bob)"
    assert "user_allow_other" in box.attempt(mount, user="alice").stderr
    box.write("/etc/fuse.conf", "user_allow_other\n")
    box.run(mount, user="alice")
    read = "cat /mnt/home/alice/m/raw/data.raw"
    assert box.run(read, user="bob") == TEXT
    assert "Permission denied" in box.attempt(read, user="65534").stderr


def test_manual_and_completion(box):
    page = box.attempt("MANWIDTH=200 man --warnings -P cat fsmount")
    assert page.stderr == ""
    for text in ("fsmount unmount [OPTIONS] DIR", "--foreground", "single_writer", "memory=2G"):
        assert text in page.stdout
    complete = """
        source /usr/local/share/bash-completion/completions/fsmount
        compopt() { echo compopt "$@"; }
        try() { COMPREPLY=() COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _fsmount_completion fsmount
                echo "${COMPREPLY[*]}"; }
        try fsmount unm; try fsmount mount -o ro,wri; try fsmount status /mn
    """
    assert box.run(complete).splitlines() == ["unmount", "ro,writable", "compopt -o default", ""]


def test_setup_can_be_repeated_and_undone_and_spares_other_files(box):
    listing = "find /usr/sbin /etc/systemd /usr/local/bin /usr/local/share -iname '*fsmount*'"
    before = box.run(listing)
    assert "needs root" in box.attempt("fsmount setup --undo", user="bob").stderr
    box.run("fsmount setup --undo")
    assert box.run(listing) == ""
    box.write("/usr/sbin/mount.fsmount", "mine")
    assert "move it away" in box.attempt(SETUP).stderr
    box.run(f"{SETUP} --undo")
    assert box.run(listing) == "/usr/sbin/mount.fsmount\n"
    box.run(f"rm /usr/sbin/mount.fsmount; {SETUP}; {SETUP}")
    assert sorted(box.run(listing).split()) == sorted(before.split())
