"""A Hugging Face dataset's card: the YAML that says which files are in which split."""

import fnmatch
import itertools
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fsmount.store.errors import MetadataError

README, YAML = "README.md", ".huggingface.yaml"
MOST_BYTES = 4 << 20
_MOST_PATTERNS = 100_000
_PARSED_GROWTH = 8
_START, _END = re.compile(rb"\s*---\r?\n"), re.compile(rb"\n---[ \t]*(\r?\n|$)")
_OUR_FIELDS = re.compile(rb"^[\"']?(configs|dataset_info)[\"']?:", re.MULTILINE)
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Pattern:
    config: str
    split: str
    glob: str
    """From the card's folder."""

    @property
    def start(self) -> str:
        """Of every path that it matches."""
        return _WILDCARD.split(self.glob, maxsplit=1)[0]

    def matches(self, path: str) -> bool:
        """`*` stays within a name, and `**` stands for any number of them."""
        steps, reached = path.split("/"), {0}
        for glob in self.glob.split("/"):
            if glob == "**":
                reached = set(range(min(reached), len(steps) + 1))
            else:
                ahead = (at for at in reached if at < len(steps))
                reached = {at + 1 for at in ahead if fnmatch.fnmatchcase(steps[at], glob)}
            if not reached:
                return False
        return len(steps) in reached


@dataclass(frozen=True)
class Card:
    patterns: tuple[Pattern, ...]
    default_config: str
    counts_rows: bool
    """It says how long each split is, and `datasets` refuses one of another length."""
    features: Mapping[str, Any]
    """By config, as the YAML lists them. `datasets` prefers these to the parts' own."""
    text_bytes: int

    def features_of(self, path: str) -> Any:
        configs = [pattern.config for pattern in self.patterns if pattern.matches(path)]
        if not self.patterns:
            configs = list(self.features) if len(self.features) == 1 else ["default"]
        return next(filter(None, map(self.features.get, configs)), None)

    @property
    def nbytes(self) -> int:
        return self.text_bytes * _PARSED_GROWTH


def front_matter(readme: bytes) -> bytes:
    if not (start := _START.match(readme)):
        return b""
    if end := _END.search(readme, start.end() - 1):
        return readme[start.end() : end.start()]
    if len(readme) >= MOST_BYTES:
        raise MetadataError(f"its YAML is over the limit of {MOST_BYTES >> 20} MiB")
    return b""


def read_card(documents: Sequence[bytes]) -> Card | None:
    """A later document's fields replace an earlier one's. None if they describe no dataset."""
    fields: dict[str, Any] = {}
    for document in filter(_OUR_FIELDS.search, documents):
        import yaml

        try:
            fields |= yaml.safe_load(document)
            if _expanded_size(fields, {}) > 4 * MOST_BYTES:
                raise MetadataError("its YAML's aliases stand for too much")
        except (yaml.YAMLError, RecursionError) as error:
            raise MetadataError(f"its YAML is invalid: {' '.join(str(error).split())}") from None
    # Early cards gave only the configs' names, for the Hub's pages.
    configs = [c for c in _listed(fields.get("configs")) if isinstance(c, dict)]
    configs = [c for c in configs if "config_name" in c]
    patterns = itertools.chain.from_iterable(map(_patterns_of, configs))
    kept = tuple(itertools.islice(patterns, _MOST_PATTERNS + 1))
    if len(kept) > _MOST_PATTERNS:
        raise MetadataError(f"it is over the limit of {_MOST_PATTERNS:,} patterns of data files")
    default = next((str(c["config_name"]) for c in configs if c.get("default")), "default")
    infos = [info for info in _listed(fields.get("dataset_info")) if isinstance(info, dict)]
    counts_rows = any(info.get("splits") for info in infos)
    described = (each for each in (*infos, *configs) if each.get("features"))
    features = {str(each.get("config_name", "default")): each["features"] for each in described}
    if not (kept or counts_rows or features):
        return None
    return Card(kept, default, counts_rows, features, sum(map(len, documents)))


def _expanded_size(value: Any, known: dict[int, int]) -> int:
    """An alias shares what it names, so a few lines can stand for gigabytes."""
    if not isinstance(value, dict | list | tuple | set):
        return 1 + len(value) if isinstance(value, str | bytes) else 1
    if id(value) not in known:
        members = (*value, *value.values()) if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_expanded_size(member, known) for member in members)
    return known[id(value)]


def _patterns_of(config: dict[str, Any]) -> Iterator[Pattern]:
    """Without `data_files`, the files' names decide."""
    for entry in _listed(config.get("data_files")):
        is_bare = isinstance(entry, str)
        split, globs = ("train", entry) if is_bare else (entry["split"], entry["path"])
        for glob in _listed(globs):
            path = posixpath.normpath(posixpath.join(config.get("data_dir") or "", glob))
            yield Pattern(str(config["config_name"]), str(split), path)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
