"""Which of a folder's files Hugging Face's `datasets` puts in which split."""

import re
from collections.abc import Sequence

from fsmount.store.conventions.dataset_card import Card, Pattern
from fsmount.store.conventions.part_names import appended_last

Splits = dict[str, list[str]]
"""The keys of each split's files. Where configs share a folder, a name is `CONFIG/SPLIT`."""

_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_SEPARATOR = "[-._ 0-9]"
_IN_A_NAME = {
    split: re.compile(f"(?:^|{_SEPARATOR})(?:{words}){_SEPARATOR}")
    for split, words in _KEYWORDS.items()
}
_SHARD = re.compile(r"(.+)-[0-9]{5}-of-[0-9]{5}.*\.")
_SPLIT_NAME = re.compile(r"\w+(\.\w+)*")
_SHARDS_FOLDER = "data"


def by_card(card: Card, folder: str, keys: Sequence[str]) -> Splits:
    """`folder` is the path from the card to where `keys` start. Empty if it names none of them."""
    start = folder and f"{folder}/"
    configs: dict[str, Splits] = {}
    for pattern, matched in _matches(card, start, keys):
        configs.setdefault(pattern.config, {}).setdefault(pattern.split, []).extend(matched)
    # One that gathers other folders too, such as `all`, has only a piece of each split here.
    wider = {pattern.config for pattern in card.patterns if not pattern.start.startswith(start)}
    configs = {name: splits for name, splits in configs.items() if name not in wider} or configs
    first = next(iter(configs.values()), {})
    if all(splits == first for splits in configs.values()):
        named = first
    else:
        named = {f"{c}/{split}": files for c in configs for split, files in configs[c].items()}
        default = configs.get(card.default_config, {})
        named |= {split: files for split, files in default.items() if split not in configs}
    return {name: appended_last(dict.fromkeys(files)) for name, files in named.items()}


def owners_by_card(card: Card, path: str) -> set[tuple[str, str]]:
    return {(p.config, p.split) for p in card.patterns if p.matches(path)}


def by_name(folder_name: str, keys: Sequence[str]) -> Splits:
    """Shards in `data/` come first, then folders' names, then keywords in the files'."""
    names = {key: key.rpartition("/")[2] for key in keys}
    stems = {key: shard[1] for key, name in names.items() if (shard := _SHARD.match(name))}
    distinct = set(stems.values())
    splits: Splits = {}
    if folder_name == _SHARDS_FOLDER and stems and all(map(_SPLIT_NAME.fullmatch, distinct)):
        for key, stem in stems.items():
            splits.setdefault(stem, []).append(key)
        return splits
    for key in keys:  # such as `year=2020/train/0.parquet`
        folders = (f"{step}-" for step in key.split("/")[:-1] if "=" not in step)
        for split in dict.fromkeys(split for step in folders for split in _keywords_in(step)):
            splits.setdefault(split, []).append(key)
    if len(splits) > 1:
        return splits
    splits = {}
    # Elsewhere shards are a config's, whose card would keep apart what keywords merge or drop.
    words = {stem: _keywords_in(f"{stem}-") for stem in distinct}
    shared = {s for s in _KEYWORDS if sum(s in found for found in words.values()) > 1}
    has_keywords = any(map(_keywords_in, names.values()))
    for key, name in names.items():
        found = _keywords_in(name)
        is_one_of_several = key in stems and (has_keywords or len(distinct) > 1)
        if is_one_of_several and (not found or shared.intersection(found)):
            found = [stems[key]]
        for split in found:
            splits.setdefault(split, []).append(key)
    if len(splits) == 1 and (own := split_of_folder(folder_name)):
        return {own: list(keys)}
    return {
        split: appended_last(sorted(files, key=lambda key: _rank(names[key], split)))
        for split, files in splits.items()
    }


def split_of_folder(name: str) -> str | None:
    """Only for a bare keyword, as a folder such as `test_run` may as well be a dataset's top."""
    word = re.sub(f"^{_SEPARATOR}+|{_SEPARATOR}+$", "", name)
    return next((split for split, words in _KEYWORDS.items() if re.fullmatch(words, word)), None)


def is_shard(key: str) -> bool:
    return bool(_SHARD.match(key.rpartition("/")[2]))


def is_one_series(keys: Sequence[str]) -> bool:
    """Otherwise they may be separate tables, such as `X_train` and `y_train`."""
    names = (key.rpartition("/")[2] for key in keys)
    stems = (re.sub(r"-[0-9]+-of-.*|_part-at-.*|\.\w+$|[0-9]+", "", name) for name in names)
    return len(set(stems)) == 1


def _keywords_in(name: str) -> list[str]:
    return [split for split, pattern in _IN_A_NAME.items() if pattern.search(name)]


def _rank(name: str, split: str) -> int:
    """`datasets` gathers a split's files by each keyword in turn, first at a name's start."""
    words = _KEYWORDS.get(split, "").split("|")
    forms = (f"{before}{word}{_SEPARATOR}" for word in words for before in ("^", _SEPARATOR))
    return next((rank for rank, form in enumerate(forms) if re.search(form, name)), 0)


def _matches(card: Card, start: str, keys: Sequence[str]) -> list[tuple[Pattern, list[str]]]:
    paths, found = {start + key: key for key in keys}, []
    for pattern in card.patterns:
        if (fixed := pattern.start) == pattern.glob:
            matched = [paths[fixed]] if fixed in paths else []
        elif fixed.startswith(start) or start.startswith(fixed):
            near = (path for path in paths if path.startswith(fixed))
            matched = [paths[path] for path in near if pattern.matches(path)]
        else:
            continue
        if matched:
            found.append((pattern, matched))
    return found
