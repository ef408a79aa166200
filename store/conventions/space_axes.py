"""Which axes are space, so that halving the resolution merges nothing else."""

import re
from collections.abc import Sequence

from fsmount.store.arrays import Axis, Role
from fsmount.store.arrays.units import microns_per

_UNNAMED = re.compile(r"(d|dim_?|axis_?|phony_dim_)[0-9]+")
_ACROSS = frozenset({"y", "x", "height", "width", "rows", "col", "cols", "column", "columns"})
_THROUGH = frozenset({"z", "depth", "plane", "planes", "slice", "slices", "section", "sections"})
_NOT_SPACE = re.compile(
    r"(step|lead|leadtime|forecast|horizon|time|times|date|timedelta|year|month|day|dayofyear|hour"
    r"|season|frame|member|ens|ensemble|number|realization|realisation|run|model|scenario"
    r"|experiment|expver|sample|batch|draw|chain|trial|replicate|quantile|percentile|threshold"
    r"|station|site|loc|location|point|face|edge|node|obs|feature|variable|component|class|category|band|channel"
    r"|wavelength|frequency|energy|angle|view|well|field|tile|round|cycle"
    r"|lev|plev|level|pressure|bnd|bound|nv|vertices)s?"
)
_PIXELS = ("", "1", "px", "pixel", "pixels", "voxel", "voxels")


def space_axes(axes: Sequence[Axis], dropped: Sequence[Axis] = ()) -> list[Axis]:
    """A map has only its horizontal ones, and an image has y, x and perhaps a depth.

    Names that say nothing count only where they must be the image's own, such as `u` and `v`.
    """
    every = (*axes, *dropped)
    if any(axis.compass for axis in every):
        return [axis for axis in axes if axis.compass]
    has_plane = sum(axis.name.lower() in _ACROSS for axis in every) >= 2
    takes_unknown = not has_plane and sum(_is_space(axis) is None for axis in every) >= 2
    verdicts = (True, None) if takes_unknown else (True,)
    return [axis for axis in axes if _is_space(axis) in verdicts]


def _is_space(axis: Axis) -> bool | None:
    """None if nothing says."""
    name, coordinate = axis.name.lower(), axis.coordinate and axis.coordinate.array
    if axis.role is not Role.SPACE:
        return False
    if name in ("z", "y", "x") or _UNNAMED.fullmatch(name):
        return True
    if any(map(_NOT_SPACE.fullmatch, re.findall("[a-z]+", name))):
        return False
    if coordinate and coordinate.dtype.kind not in "iuf":
        return False
    stated = coordinate and coordinate.description.attributes.get("units")
    if (unit := str(stated or axis.unit or "")).lower() not in _PIXELS:
        return microns_per(unit) is not None
    return True if name in _ACROSS | _THROUGH else None
