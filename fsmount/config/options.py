"""The `-o` options: their names, defaults and spellings."""

import contextlib
import difflib
import functools
import math
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fsmount.config.state import choose_folders, unusable
from fsmount.errors import UsageError
from fsmount.store.kv.base import StoreOptions
from fsmount.store.kv.hosts import home
from fsmount.store.kv.icechunk import BRANCHES, TAGS, Revision
from fsmount.store.location import public_url
from fsmount.store.runtime.engine import MIB, Engine

GIB = 1 << 30
MIN_MEMORY = 16 * MIB
# A Google Cloud project's id or number has six characters or more, so "false" and "no" are none.
_PROJECT = r"[a-z0-9][a-z0-9.:-]{5,}"


def parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,19}(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)):
        raise ValueError("expected a size such as 512M or 2G")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def _memory(text: str) -> int:
    if (size := parse_size(text)) < MIN_MEMORY:
        raise ValueError("the least that works is 16M")
    return size


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d+)?s?", text):
        raise ValueError("expected a number of seconds")
    return float(text.removesuffix("s"))


def _ttl(text: str) -> float:
    return math.inf if text == "never" else _seconds(text)


def _timeout(text: str) -> float:
    if (seconds := _seconds(text)) == 0:
        raise ValueError("it must be more than 0")
    return seconds


def _requests(text: str) -> int:
    if not re.fullmatch(r"\d{1,4}", text) or not 1 <= int(text) <= 4096:
        raise ValueError("expected a number from 1 to 4096")
    return int(text)


def _folder(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()


def _number(pattern: str, base: int, example: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected a number such as {example}")
        return int(text, base)

    return parse


def _one_of(text: str, choices: Iterable[str]) -> str:
    if text not in choices:
        raise ValueError(f"the choices are {', '.join(choices)}")
    return text


def _formats(text: str) -> frozenset[str]:
    from fsmount.formats.registry import FORMATS  # slow to import, and most commands never ask

    listed = [name for name, f in FORMATS.items() if f.is_listed and (f.layout or f.render)]
    return frozenset(_one_of(name, listed) for name in text.split("+"))


def _statuses(text: str) -> frozenset[int]:
    return frozenset(int(_one_of(status, ("404", "403"))) for status in text.split("+"))


def _endpoint(text: str) -> str:
    if not re.match(r"https?://.", text):
        raise ValueError("expected a URL that starts with http:// or https://")
    return text


def _prefixes(text: str) -> tuple[str, ...]:
    """A + within a name is no separator."""
    prefixes = re.split(r"\+(?=/|~|\w+://)", text)
    return tuple(each if "://" in each else str(_folder(each)) for each in prefixes)


def _host(text: str) -> str:
    if not re.fullmatch(r"[^\s,/]{1,100}", text):
        raise ValueError("expected a host's name, as `fsmount recover` gives it")
    return text


def default_state_dir() -> Path:
    if base := os.environ.get("XDG_STATE_HOME"):
        return Path(base).absolute() / "fsmount"
    return (Path("/var/lib") if os.geteuid() == 0 else home() / ".local/state") / "fsmount"


def _default_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    path = Path("/sys/fs/cgroup", controllers, folder.relative_to("/"), name)
                    limits.append(int(path.read_text()))
    return max(MIN_MEMORY, min(min(limits) // 4, 4 * GIB))


_id, _umask = _number(r"\d{1,10}", 10, "1000"), _number(r"0?[0-7]{1,3}", 8, "022")
_commit = functools.partial(_one_of, choices=("close", "fsync"))


def _option(example: str, parse: Callable[[str], Any], meaning: str, default: Any = None) -> Any:
    """A `default` that is a function is called in each process that needs it."""
    how: Any = {"default_factory" if callable(default) else "default": default}
    return field(metadata={"example": example, "parse": parse, "meaning": meaning}, **how)


def _flag(meaning: str, *variants: str) -> Any:
    return field(metadata={"meaning": meaning, "variants": variants}, default=False)


@dataclass(frozen=True)
class Options:
    memory: int = _option(
        "2G",
        _memory,
        "One budget for chunks, read-ahead and staged writes (a quarter of RAM, at most 4G).",
        _default_memory,
    )
    cache_dir: Path | None = _option(
        "DIR",
        _folder,
        "Keep remote bytes on disk, across mounts (~/.cache/fsmount, or /var/cache/fsmount for "
        "root). The cache is off unless this or cache_size is given.",
    )
    cache_size: int | None = _option("20G", parse_size, "The disk cache's limit.")
    state_dir: Path = _option(
        "DIR",
        _folder,
        "Journal, log and spill files (~/.local/state/fsmount, or /var/lib/fsmount for root).",
        default_state_dir,
    )
    host: str | None = _option(
        "NAME",
        _host,
        "Whose part of a shared state_dir to use (this host's), as to finish the work of a node or "
        "container that is gone.",
    )
    spill_size: int | None = _option(
        "32G",
        parse_size,
        "Disk for what outgrows memory (a quarter of the free space, at most 32G).",
    )
    history_size: int | None = _option(
        "20G",
        parse_size,
        "Disk for what commits replace, so that they can be undone (a quarter of the free space, "
        "at most 20G). 0 turns history off.",
    )
    ttl: float = _option(
        "60", _ttl, "Seconds before others' changes show at the next open, or never.", 60.0
    )
    timeout: float = _option(
        "30", _timeout, "Seconds without progress before a request fails with EIO.", 30.0
    )
    requests: int | None = _option(
        "256",
        _requests,
        "How many reads a source has in flight (256 for a cloud or a web server, else 64).",
    )
    writable: bool | str = _flag(
        "Allow writes. With writable=new, only to outputs, labels and ordinary files.", "new"
    )
    rw: bool = _flag("No effect, because mount(8) passes it by itself.")
    ro: bool = _flag("Forbid writes, even with writable.")
    commit: str = _option("close", _commit, "Or fsync: only an explicit fsync publishes.", "close")
    single_writer: bool = _flag(
        "Write to a store that cannot compare-and-swap, or to Icechunk on a disk."
    )
    formats: frozenset[str] | None = _option(
        "npy+tif", _formats, "Which data.* files are listed (all)."
    )
    endpoint: str | None = _option("URL", _endpoint, "The object store's address.")
    region: str | None = _option("NAME", str, "The bucket's region.")
    profile: str | None = _option("NAME", str, "A profile in ~/.aws.")
    anon: bool = _flag("Send no credentials.")
    requester_pays: bool | str = _flag(
        "Pay for requests to the bucket. On GCS, requester_pays=PROJECT names who is billed.",
        "PROJECT",
    )
    missing: frozenset[int] = _option(
        "404+403",
        _statuses,
        "Which HTTP answers mean that a chunk was never written (404).",
        frozenset({404}),
    )
    follow_links: bool = _flag("Follow symbolic links that lead out of a local source.")
    allow_refs: tuple[str, ...] = _option(
        "PREFIX",
        _prefixes,
        "A folder or URL outside the source into which files may refer. Join several with +.",
        (),
    )
    branch: str | None = _option("NAME", str, "The branch of an Icechunk repository (main).")
    tag: str | None = _option("NAME", str, "Or one of its tags.")
    iceberg_catalog: str | None = _option(
        "NAME", str, "The pyiceberg catalog that owns the source's Iceberg tables."
    )
    direct_io: bool = _flag("Read past the page cache: faster for large reads, slower for small.")
    allow_other: bool = _flag("Let other users in, as far as the files' modes allow.")
    uid: int = _option("1000", _id, "The files' owner (you).", os.getuid)
    gid: int = _option("1000", _id, "The files' group (yours).", os.getgid)
    umask: int = _option("022", _umask, "Permission bits to clear.", 0o022)
    debug: bool = _flag("Log each read: its path, range, chunks, use of the cache and time.")

    @property
    def can_write(self) -> bool:
        return bool(self.writable) and not self.ro

    @property
    def spares_datasets(self) -> bool:
        """Whether arrays and tables that saves did not make are read-only."""
        return self.writable == "new"

    @property
    def revision(self) -> Revision | None:
        if self.branch and self.tag:
            raise UsageError("give the option branch or the option tag, not both")
        if self.tag:
            return Revision(TAGS, self.tag)
        return Revision(BRANCHES, self.branch) if self.branch else None

    def for_another_reader(self) -> dict[str, Any]:
        """Those that are set and bear on reads, as JSON that `fsmount.open` takes as keywords."""
        names = [spec.name for spec in fields(StoreOptions)]
        names += ["memory", "state_dir", "host", "spill_size", "branch", "tag", "iceberg_catalog"]
        usual = Options()
        given: dict[str, Any] = {"ro": True} | ({"ttl": 0} if self.can_write else {})
        for name in names:
            if (value := getattr(self, name)) != getattr(usual, name):
                is_several = isinstance(value, tuple | frozenset)
                plain = (
                    sorted(value)
                    if is_several
                    else str(value)
                    if isinstance(value, Path)
                    else value
                )
                given.setdefault(name, plain)
        return given

    def for_store(self) -> StoreOptions:
        given = {spec.name: getattr(self, spec.name) for spec in fields(StoreOptions)}
        # From the first request: a writer must not open an array by metadata from the disk cache.
        return StoreOptions(**(given | {"ttl": 0} if self.can_write else given))

    def new_engine(self, *, must_write: bool = False) -> Engine:
        """One that only reads does without a `state_dir` that it cannot write in."""
        must_write |= self.can_write
        own, sharing = choose_folders(self.state_dir, self.host, must_write=must_write)
        try:
            share = shutil.disk_usage(sharing.scratch).free // 4 if sharing.scratch else 0
            shared = {spec.name: getattr(self, spec.name) for spec in fields(Engine)}
            for name, most in (("spill_size", 32 * GIB), ("history_size", 20 * GIB)):
                shared[name] = min(share, most) if shared[name] is None else shared[name]
            shared["state_dir"] = own
            return Engine(**shared, shared_as=sharing)
        except OSError as error:
            raise unusable(self.state_dir, error) from None


SPECS = {spec.name: spec for spec in fields(Options)}

# Addressed to mount(8) or systemd, or without effect here: no file is executable, a device or
# set-uid, and access times never move.
_GENERIC = re.compile(
    r"_netdev|nofail|defaults|default_permissions|users|owner|group|async|comment|[xX]-.*"
    r"|(no)?(auto|user|dev|suid|exec|(dir|rel|strict)?atime|lazytime)"
)


def is_flag(name: str) -> bool:
    return "parse" not in SPECS[name].metadata


def is_variant(name: str, value: object) -> bool:
    """Whether it is a word that the flag takes, as in `writable=new`."""
    words = SPECS[name].metadata["variants"]
    patterns = (_PROJECT if word == "PROJECT" else word for word in words)
    return isinstance(value, str) and any(re.fullmatch(pattern, value) for pattern in patterns)


def describe_options() -> list[tuple[str, str]]:
    """How each option is spelled, and what it means."""
    return [
        (name if is_flag(name) else f"{name}={spec.metadata['example']}", spec.metadata["meaning"])
        for name, spec in SPECS.items()
    ]


def given_options(texts: Iterable[str], *, sloppy: bool = False) -> dict[str, Any]:
    """The last use of an option wins. `sloppy` skips unknown ones."""
    return {
        name: parse_option(name, value)
        for name, value in split_options(texts)
        if name in SPECS or not (sloppy or _GENERIC.fullmatch(name))
    }


def split_options(texts: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Each text is a comma-separated list, in which quotes protect commas."""
    for text in texts:
        words = shlex.shlex(text, posix=True)
        words.whitespace, words.whitespace_split = ",", True
        words.commenters, words.quotes, words.escape = "", '"', ""
        try:
            items = [item.strip() for item in words if item.strip()]
        except ValueError:
            raise UsageError("an option has a quote that is never closed") from None
        for item in items:
            name, has_value, value = item.partition("=")
            yield name, value if has_value else None


def parse_option(name: str, text: str | None) -> Any:
    if name not in SPECS:
        raise UsageError(f"unknown option {name!r}{suggest(name, SPECS)}")
    if is_flag(name):
        if text is not None and not is_variant(name, text):
            others = "".join(f" but {word}" for word in SPECS[name].metadata["variants"])
            raise UsageError(f"option {name} takes no value{others}")
        return text or True
    if not text:
        raise UsageError(f"option {name} needs a value")
    try:
        return SPECS[name].metadata["parse"](text)
    except ValueError as error:
        raise UsageError(f"bad option {name}={public_url(text)}: {error}") from None


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelled name."""
    near = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"; did you mean {near[0]}?" if near else ""
