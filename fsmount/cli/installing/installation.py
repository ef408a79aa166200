"""The files that `fsmount setup` puts outside the Python installation."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from click.shell_completion import get_completion_class

from fsmount.cli import group
from fsmount.cli.installing.manual import manual
from fsmount.errors import UsageError
from fsmount.fuse import unmounting

# Only files that say this are ever replaced or removed.
_MARK = "Installed by fsmount setup"
_COMMAND_IN_UNITS = "/usr/bin/env fsmount"
_SERVICE = "fsmount@.service"


@dataclass(frozen=True)
class InstalledFile:
    path: Path
    text: str
    mode: int = 0o644

    @property
    def is_ours(self) -> bool:
        return self.path.is_file() and _MARK.encode() in self.path.read_bytes()

    @property
    def is_foreign(self) -> bool:
        return os.path.lexists(self.path) and not self.is_ours

    def write(self) -> None:
        """Whole or not at all: mount(8) may run a helper at any moment."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f".{self.path.name}.new")
        draft.write_text(self.text)
        draft.chmod(self.mode)
        draft.replace(self.path)

    def remove(self) -> None:
        self.path.unlink()
        if self.path.parent.name == "fsmount":
            with contextlib.suppress(OSError):
                self.path.parent.rmdir()


def system_files() -> Iterator[InstalledFile]:
    yield _script("/sbin/mount.fsmount", "fsmount.system.mount_helper")
    yield _script("/sbin/mount.fuse.fsmount", "fsmount.system.mount_helper")
    # However it was mounted, the kernel calls the type fuse.fsmount.
    yield _script(unmounting.HELPER, "fsmount.system.umount_helper")
    if not (command := _script("/usr/local/bin/fsmount", "fsmount")).is_foreign:  # as from pip
        yield command
    yield _unit(Path("/etc/systemd/system"), _SERVICE)
    yield _unit(Path("/etc/systemd/user"), f"user/{_SERVICE}")
    share = Path("/usr/local/share")
    for name in ("mnt-lab.mount", "mnt-lab.automount"):
        yield _unit(share / "doc/fsmount", f"examples/{name}")
    yield from _documentation(share)
    yield _completion("zsh", share / "zsh/site-functions/_fsmount")


def user_files() -> Iterator[InstalledFile]:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    yield _unit(config / "systemd/user", f"user/{_SERVICE}")
    yield from _documentation(Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"))


def reload_systemd(*, user: bool) -> None:
    """Where it is running. If this fails, systemd still finds a new unit at its first use."""
    if os.path.isdir("/run/systemd/system") and shutil.which("systemctl"):
        command = ["systemctl", "--user" if user else "--system", "daemon-reload"]
        subprocess.run(command, capture_output=True, check=False)


def _documentation(share: Path) -> Iterator[InstalledFile]:
    yield InstalledFile(share / "man/man1/fsmount.1", f'.\\" {_MARK}\n{manual()}')
    yield _completion("bash", share / "bash-completion/completions/fsmount")
    yield _completion("fish", share / "fish/vendor_completions.d/fsmount.fish")


def _script(path: str, module: str) -> InstalledFile:
    """-P, because root must not import from whichever folder it happens to be in."""
    command = shlex.join([sys.executable, "-P", "-m", module])
    return InstalledFile(Path(path), f'#!/bin/sh\n# {_MARK}\nexec {command} "$@"\n', 0o755)


def _unit(folder: Path, name: str) -> InstalledFile:
    if set(sys.executable) & set("\"'\\$\n"):
        raise UsageError(f"systemd cannot run {sys.executable}; install fsmount at a plainer path")
    command = f'"{sys.executable.replace("%", "%%")}" -P -m fsmount'
    text = resources.files(__package__).joinpath(f"units/{name}").read_text()
    text = text.replace(_COMMAND_IN_UNITS, command)
    return InstalledFile(folder / Path(name).name, f"# {_MARK}\n{text}")


def _completion(shell: str, path: Path) -> InstalledFile:
    kind = get_completion_class(shell)
    assert kind
    completer = kind(group.fsmount, {}, "fsmount", "_FSMOUNT_COMPLETE")
    script = completer.source_template % completer.source_vars()
    return InstalledFile(path, f"{script}\n# {_MARK}\n")
