"""Recognising a volume by its `info` file, and the scales that it names."""

import contextlib
from collections.abc import Mapping
from typing import Any

from fsmount.store.catalog import Catalog
from fsmount.store.conventions import fields
from fsmount.store.drivers.precomputed.array import Scale, ShardedScale, finest_first
from fsmount.store.errors import MetadataError
from fsmount.store.group import Group

FORMAT = "precomputed"
_INFO = "info"
_VOLUME_TYPE = "neuroglancer_multiscale_volume"
_LARGEST_INFO_BYTES = 1 << 24


def probe_volume(catalog: Catalog, path: str) -> Group | None:
    """Meshes, skeletons and unrelated programs have files of that name too."""
    listing = catalog.list(path)
    if listing is not None:
        stat = listing.files.get(_INFO)
        if stat is None or stat.size > _LARGEST_INFO_BYTES:
            return None
    try:
        document = catalog.document(path, _INFO)
    except MetadataError:
        return None
    if document is None:
        return None
    info = document.content
    if info.get("@type") != _VOLUME_TYPE and not ("scales" in info and "data_type" in info):
        return None
    children = tuple(key.partition("/")[0] for key in scales_by_key(info))
    return Group(FORMAT, info, document.modified_ns, children, frozenset({_INFO}))


def probe_scale(catalog: Catalog, path: str) -> Scale | None:
    for above, group, key in catalog.groups_above(path):
        if group.format == FORMAT and (scale := scales_by_key(group.attributes).get(key)):
            if (info := catalog.document(above, _INFO)) is None:
                return None
            scale = scales_by_key(info.content).get(key, scale)
            kind = ShardedScale if scale.get("sharding") else Scale
            with fields.reading(f"{catalog.store.describe(info.key)}, scale {key}"):
                return kind(catalog, path, info, scale)
    return None


def scales_by_key(info: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Finest first. A scale that is kept outside the volume's folder is left out."""
    scales = {}
    for scale in finest_first(info):
        with contextlib.suppress(MetadataError, AttributeError):
            scales[fields.path_below(scale.get("key"), "key")] = scale
    return scales


def level_names(info: Mapping[str, Any]) -> list[str]:
    scales = scales_by_key(info)
    if not scales:
        raise MetadataError("info names no scale within the volume's folder")
    first = finest_first(info)[0]
    if not any(first is scale for scale in scales.values()):
        raise MetadataError("the finest scale is not within the volume's folder")
    return list(scales)
