"""fsmount(1), written from the commands' own help so that the two cannot disagree."""

from collections.abc import Iterable, Iterator

import click

from fsmount import __version__
from fsmount.cli import group
from fsmount.config.options import describe_options

_DESCRIPTION = """\
fsmount shows a chunked store, on a local disk or an object store, as ordinary files. Each array \
or table is a folder whose data.* files hold its values in different formats, made as they are \
read. Views are folders that ls does not show, such as raw/z_100-200/bin_2/data.tif. README.txt \
at the top of a mount has paths to try."""

_MOUNT_FILE = """\
[options]
allow_other = true

[datasets.overview]
source = "s3://lab/brain.zarr"
view = "raw/bin_4"
profile = "lab"
"""

_FILES = (
    ("/etc/fsmount/NAME.toml", "The mount file that fsmount@NAME.service mounts at /mnt/NAME."),
    ("/etc/fsmount/NAME.env", "That service's SOURCE, DIR, OPTIONS and credentials."),
    ("~/.config/fsmount/", "The same for a user's service, which mounts at ~/mnt/NAME."),
    ("/var/lib/fsmount/, ~/.local/state/fsmount/", "Logs, the journal, and saves set aside."),
)


def manual() -> str:
    return "\n".join(_lines()) + "\n"


def _lines() -> Iterator[str]:
    yield f'.TH FSMOUNT 1 "" "fsmount {__version__}" "User Commands"'
    yield from (".nh", ".ad l", ".SH NAME", r"fsmount \- chunked stores as ordinary files")
    yield ".SH SYNOPSIS"
    yield from _verbatim("fsmount COMMAND [ARGUMENTS]\nmount -t fuse.fsmount SOURCE DIR [-o OPTS]")
    yield from (".SH DESCRIPTION", _escape(_DESCRIPTION), ".SH COMMANDS")
    top = click.Context(group.fsmount, info_name="fsmount")
    for name in group.fsmount.list_commands(top):
        command = group.fsmount.get_command(top, name)
        assert command
        yield from _command(click.Context(command, top, name))
    yield from (".SH MOUNT OPTIONS", *_definitions(describe_options()))
    yield ".SH MOUNT FILES"
    yield "A SOURCE that ends in .toml puts several datasets under one mount:"
    yield from _verbatim(_MOUNT_FILE)
    yield from (".SH FSTAB", _escape("After fsmount setup:"))
    yield from _verbatim("s3://lab/a.zarr /mnt/a fuse.fsmount _netdev,nofail,allow_other 0 0")
    yield from (".SH FILES", *_definitions(_FILES))
    yield ".SH EXIT STATUS"
    yield "0 on success, 1 on failure, 2 for a malformed command line."
    yield "Through mount(8) and umount(8), 32 on failure."
    yield from (".SH SEE ALSO", "mount(8), fstab(5), systemd.mount(5), fusermount3(1)")


def _command(context: click.Context) -> Iterator[str]:
    command = context.command
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    yield f".SS {_escape(usage)}"
    for paragraph in (command.help or "").split("\n\n"):
        yield from (".PP", _escape(" ".join(paragraph.replace("\b", "").split())))
    options = (option for option in command.params if isinstance(option, click.Option))
    yield from _definitions(filter(None, (option.get_help_record(context) for option in options)))


def _definitions(entries: Iterable[tuple[str, str]]) -> Iterator[str]:
    for term, meaning in entries:
        yield from (".TP", rf"\fB{_escape(term)}\fR", _escape(meaning))


def _verbatim(text: str) -> Iterator[str]:
    yield from (".PP", ".nf", *map(_escape, text.splitlines()), ".fi")


def _escape(text: str) -> str:
    spelled = {"\\": r"\e", "-": r"\-", "`": "", "'": r"\(aq", '"': r"\(dq", "~": r"\(ti"}
    return r"\&" + text.translate(str.maketrans(spelled))
