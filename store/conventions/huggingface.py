"""The features that Hugging Face's `datasets` keeps in a schema: what each column means."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from fsmount.store.tables.table import Table
from fsmount.store.tables.values import is_list

KEY = b"huggingface"
_LISTS = ("List", "LargeList", "Sequence")

Features = dict[str, Any]
"""By column, as the JSON of `datasets` has them."""


def read_features(metadata: Mapping[bytes, bytes] | None) -> Features:
    try:
        return dict(json.loads((metadata or {})[KEY])["info"]["features"])
    except (LookupError, TypeError, ValueError, RecursionError):
        return {}


def dump_features(features: Features) -> bytes:
    return json.dumps({"info": {"features": features}}).encode()


def agreed_features(schemas: Iterable[pa.Schema]) -> Features:
    """Without those that parts disagree on: one part's class names would mislabel another's."""
    agreed: Features = {}
    disputed = set()
    for text in dict.fromkeys((schema.metadata or {}).get(KEY, b"") for schema in schemas):
        for name, feature in read_features({KEY: text}).items():
            if _essence(agreed.setdefault(name, feature)) != _essence(feature):
                disputed.add(name)
    return {name: feature for name, feature in agreed.items() if name not in disputed}


def features_in_card(listed: Any) -> Features:
    """The labels and images among a card's `features`, which `datasets` prefers to a footer's."""
    features: Features = {}
    for entry in listed if isinstance(listed, list) else ():
        match entry:
            case {"name": name, "dtype": {"class_label": {"names": dict(names) | list(names)}}}:
                numbered = dict(enumerate(names)) if isinstance(names, list) else names
                by_text = {str(number): str(label) for number, label in numbered.items()}
                ordered = [by_text.get(str(number)) for number in range(len(by_text))]
                if None not in ordered:
                    features[str(name)] = {"names": ordered, "_type": "ClassLabel"}
            case {"name": name, "dtype": "image"}:
                features[str(name)] = {"_type": "Image"}
            case {"name": name, "dtype": {"image": dict(settings)}}:
                mode = {"mode": str(settings["mode"])} if settings.get("mode") else {}
                decode = {"decode": False} if settings.get("decode") is False else {}
                features[str(name)] = {**mode, **decode, "_type": "Image"}
    return features


def class_names(table: Table, name: str) -> list[str]:
    """A ClassLabel's names, by their numbers. Empty for any other column."""
    feature = read_features(table.stored.schema.metadata).get(name)
    return _classes(feature, table.field(name).type)


def classes_by_leaf(feature: Any, kind: pa.DataType) -> list[list[str]]:
    """The same for each of Parquet's columns within one of `kind`."""
    is_listed = _type_of(feature) in _LISTS or (isinstance(feature, list) and len(feature) == 1)
    item = (
        (feature[0] if isinstance(feature, list) else feature.get("feature")) if is_listed else {}
    )
    if is_list(kind):
        return classes_by_leaf(item, kind.value_type)
    if pa.types.is_struct(kind):  # before 4.0, a Sequence of dicts was stored as a dict of lists
        members = item if is_listed else feature
        found = [members.get(f.name) if isinstance(members, dict) else None for f in kind]
        pairs = zip(found, kind, strict=True)
        return [c for m, f in pairs for c in classes_by_leaf([m] if is_listed else m, f.type)]
    if isinstance(kind, pa.BaseExtensionType):
        return classes_by_leaf(None, kind.storage_type)
    if pa.types.is_map(kind):
        return classes_by_leaf(None, kind.field(0).type)
    return [_classes(feature, kind)]


def image_mode(feature: Any) -> str | None:
    """Pillow's mode for the images of a column or its lists: empty for any, None for no images."""
    while _type_of(feature) in _LISTS or (isinstance(feature, list) and feature):
        feature = feature[0] if isinstance(feature, list) else feature.get("feature")
    return str(feature.get("mode") or "") if _type_of(feature) == "Image" else None


def features_of(table: Table) -> Features:
    """For the columns of a view, which may have gathered the stored values into lists."""
    stored = read_features(table.stored.schema.metadata)

    def as_viewed(name: str, kind: pa.DataType) -> Any:
        if kind == table.stored.field(name).type:
            return stored[name]
        inner = as_viewed(name, kind.value_type)
        return {"feature": inner, "length": kind.list_size, "_type": "List"}

    return {f.name: as_viewed(f.name, f.type) for f in table.schema if f.name in stored}


def _classes(feature: Any, kind: pa.DataType) -> list[str]:
    is_label = _type_of(feature) == "ClassLabel" and pa.types.is_integer(kind)
    names = feature.get("names") if is_label else None
    return [str(label) for label in names] if isinstance(names, list) else []


def _type_of(feature: Any) -> Any:
    return feature.get("_type") if isinstance(feature, dict) else None


def _essence(feature: Any) -> Any:
    """Releases of `datasets` differ in how they name a list and in which defaults they write."""
    if isinstance(feature, list) and len(feature) == 1 and isinstance(feature[0], dict):
        return _essence(feature[0])
    if _type_of(feature) in _LISTS:
        return _essence(feature.get("feature"))
    if isinstance(kind := _type_of(feature), str):
        return kind, feature.get("names"), feature.get("mode"), feature.get("sampling_rate")
    if isinstance(feature, dict):
        return {name: _essence(member) for name, member in feature.items()}
    return feature
