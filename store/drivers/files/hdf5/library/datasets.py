"""A dataset's type, shape and layout."""

import os
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5s, h5t, h5z

from fsmount.store.conventions.netcdf import DEFAULT_FILLS
from fsmount.store.drivers.files.hdf5 import facts
from fsmount.store.drivers.files.hdf5.filters import is_undone_here
from fsmount.store.drivers.files.hdf5.library.attributes import attributes_of, text_of
from fsmount.store.drivers.files.hdf5.library.dimensions import Dimensions, address_of
from fsmount.store.drivers.files.hdf5.library.layout_message import index_place
from fsmount.store.drivers.files.parser_process import OpenFile
from fsmount.store.errors import MetadataError

_TEXT_ENDS = {h5t.STR_NULLTERM: b"\0", h5t.STR_SPACEPAD: b" "}
_BITFIELDS = [getattr(h5t, f"STD_B{bits}{end}E") for bits in (8, 16, 32, 64) for end in "LB"]


class _NotReadError(Exception):
    """Says what a dataset has."""


def describe(
    file: OpenFile, addressing: facts.Addressing, dimensions: Dimensions, dataset: Any, path: bytes
) -> facts.DatasetFacts:
    try:
        plan, dtype = dataset.id.get_create_plist(), _dtype(dataset)
        # To tell the shape of a virtual dataset that grows, libhdf5 would look for its sources.
        virtual = _virtual(plan) if plan.get_layout() == h5d.VIRTUAL else None
        if dataset.shape is None:
            raise _NotReadError("no shape and no values (a null dataspace)")
        stated = map(plan.get_filter, range(plan.get_nfilters()))
        filters = tuple(facts.Filter(n, values, text_of(name)) for n, _, values, name in stated)
        filters = filters if dataset.chunks else ()
        if virtual and dtype.shape:
            raise _NotReadError("virtual elements that are themselves arrays")
        layout = virtual or _layout(file, addressing, dataset, plan, filters)
    except _NotReadError as error:
        raise MetadataError(f"{text_of(path)} is not read, as it has {error}") from None
    attributes, notes = attributes_of(dataset)
    axes, inner = dimensions.of(dataset, path), dtype.shape
    stored = np.dtypes.StringDType() if dtype.hasobject else _without_metadata(dtype.base)
    fill = _fill(dataset, plan, stored)
    has_own_fill = plan.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    padding = attributes.get("_FillValue", DEFAULT_FILLS.get(stored.str[1:]))
    is_short = tuple(size for _, size in axes) != dataset.shape
    is_default = is_short and not has_own_fill and stored.kind in "iuf"
    packing = attributes.keys() & {"scale_factor", "add_offset"}
    return facts.DatasetFacts(
        path=path,
        attributes=attributes,
        is_netcdf=dimensions.is_netcdf,
        names=(*(name for name, _ in axes), *[None] * len(inner)),
        shape=(*(size for _, size in axes), *inner),
        stored_shape=(*dataset.shape, *inner),
        chunks=dataset.chunks and (*dataset.chunks, *inner),
        stored=stored,
        text_ends=() if dtype.hasobject else (*_text_ends(dataset.id.get_type()),),
        fill=fill,
        padding=np.array(padding or 0, stored) if is_default else fill,
        layout=layout,
        filters=filters,
        is_text=dtype == "S1" and dimensions.ends_in_letters(dataset, path),
        unpacks_to_float32={dataset.attrs.get_id(n).dtype.str[1:] for n in packing} == {"f4"},
        labels=h5py.check_enum_dtype(dtype.base),
        notes=notes,
    )


def _dtype(dataset: Any) -> np.dtype:
    try:
        dtype = dataset.dtype
    except (TypeError, ValueError, RuntimeError) as error:
        raise _NotReadError(f"a type that NumPy lacks ({error})") from None
    while dtype.base.shape:
        dtype = np.dtype((dtype.base.base, dtype.shape + dtype.base.shape))
    if dtype.hasobject and not h5py.check_string_dtype(dtype.base):
        if dtype.base.names:
            raise _NotReadError("records with references, or with fields of varying length")
        is_reference = h5py.check_ref_dtype(dtype.base)
        raise _NotReadError("references" if is_reference else "sequences of varying length")
    return dtype


def _without_metadata(dtype: np.dtype) -> np.dtype:
    """h5py's would have the daemon import it."""
    if dtype.shape:
        return np.dtype((_without_metadata(dtype.base), dtype.shape))
    if not (fields := dtype.fields):
        return np.dtype(dtype.str)
    formats = [_without_metadata(field[0]) for field in fields.values()]
    offsets = [field[1] for field in fields.values()]
    return np.dtype(
        {"names": [*fields], "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
    )


def _is_as_in_numpy(stored: Any) -> bool:
    """Whether a type's bytes mean the same as those of the dtype that h5py gives it."""
    if (dtype := stored.dtype).hasobject or dtype.itemsize != stored.get_size():
        return False
    kind = stored.get_class()
    if kind in (h5t.ARRAY, h5t.ENUM):
        return _is_as_in_numpy(stored.get_super())
    if kind == h5t.COMPOUND:
        members = range(stored.get_nmembers())
        offsets = [f[1] for f in dtype.fields.values()] if dtype.names else [0, dtype.itemsize // 2]
        is_placed = offsets == [*map(stored.get_member_offset, members)]
        return is_placed and all(_is_as_in_numpy(stored.get_member_type(n)) for n in members)
    if kind == h5t.BITFIELD:
        return stored in _BITFIELDS
    if kind == h5t.INTEGER:  # one byte has an order too, which NumPy does not keep
        return stored.get_precision() == 8 * dtype.itemsize
    return kind in (h5t.STRING, h5t.OPAQUE) or stored == h5t.py_create(dtype)


def _text_ends(stored: Any, field: tuple[str, ...] = ()) -> list[tuple[tuple[str, ...], bytes]]:
    kind = stored.get_class()
    if kind == h5t.ARRAY:
        return _text_ends(stored.get_super(), field)
    if kind == h5t.COMPOUND:
        members = enumerate(stored.dtype.names or ())
        inner = (_text_ends(stored.get_member_type(n), (*field, name)) for n, name in members)
        return [each for ends in inner for each in ends]
    end = _TEXT_ENDS.get(stored.get_strpad()) if kind == h5t.STRING else None
    return [(field, end)] if end and (stored.get_size() > 1 or end == b" ") else []


def _fill(dataset: Any, plan: Any, stored: np.dtype) -> np.ndarray:
    is_stated = plan.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    if not is_stated or plan.get_fill_time() == h5d.FILL_TIME_NEVER:
        return np.zeros((), stored)
    if dataset.dtype.shape:
        raise MetadataError("a fill value that is itself an array is not read")
    if stored.hasobject:
        return np.array(text_of(dataset.fillvalue or b""), stored)
    return np.array(dataset.fillvalue).astype(stored)


def _layout(
    file: OpenFile,
    addressing: facts.Addressing,
    dataset: Any,
    plan: Any,
    filters: tuple[facts.Filter, ...],
) -> facts.Layout:
    kind, is_plain = plan.get_layout(), _is_as_in_numpy(dataset.id.get_type())
    if count := plan.get_external_count():
        if not is_plain:
            raise _NotReadError("values of an unusual type in other files")
        segments = map(plan.get_external, range(count))
        return facts.External(tuple((os.fsdecode(name), at, size) for name, at, size in segments))
    if kind == h5d.CONTIGUOUS and not dataset.id.get_storage_size():
        return facts.Unwritten()
    if kind == h5d.CONTIGUOUS and is_plain:
        return facts.Contiguous(dataset.id.get_offset())
    if kind == h5d.CHUNKED and is_plain and all(map(is_undone_here, filters)):
        index = index_place(file, addressing, address_of(dataset))
        return facts.Chunked(addressing, index, dataset.maxshape)
    if lacking := [each for each in filters if not h5z.filter_avail(each.number)]:
        unknown = next((each for each in lacking if not is_undone_here(each)), None)
        number, _, name = unknown or lacking[0]
        beside = "" if unknown else " beside an unusual type or filter"
        raise _NotReadError(f"the filter {number}{f' ({name[:60]})' if name else ''}{beside}")
    return facts.ByLibrary()


def _virtual(plan: Any) -> facts.Virtual:
    found = []
    for number in range(plan.get_virtual_count()):
        if (space := plan.get_virtual_vspace(number)).get_select_type() != h5s.SEL_NONE:
            target = _slabs(space) or tuple(facts.Slab(0, size, 1, size) for size in space.shape)
            names = plan.get_virtual_filename(number), plan.get_virtual_dsetname(number)
            file, path = (name.replace("%%", "%") for name in names)
            source = facts.Elsewhere(file, os.fsencode(path))
            found.append(facts.Mapped(target, source, _slabs(plan.get_virtual_srcspace(number))))
    return facts.Virtual(tuple(found))


def _slabs(space: Any) -> tuple[facts.Slab, ...] | None:
    if space.get_select_type() == h5s.SEL_ALL:
        return None
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        raise _NotReadError("a virtual mapping whose selection is irregular")
    sides = [*zip(*space.get_regular_hyperslab(), strict=True)]
    if any(h5s.UNLIMITED in side for side in sides):
        raise _NotReadError("a virtual mapping of unlimited length")
    # The stride of a single block is left at 1.
    return tuple(facts.Slab(at, max(step, block), count, block) for at, step, count, block in sides)
