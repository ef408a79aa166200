"""The one list of file formats."""

import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from fsmount.formats import mrc, nifti, npy, nrrd
from fsmount.formats.first_bytes import Outline
from fsmount.formats.h5 import file as h5
from fsmount.formats.layout import Content, Layout
from fsmount.formats.netcdf import file as netcdf
from fsmount.formats.netcdf import model as netcdf_model
from fsmount.formats.saved_file import SavedFile
from fsmount.formats.spool import Spool
from fsmount.formats.tiff import geotiff, imagej, ome_tiff, slide
from fsmount.formats.volumes.gzipped import Gzipped
from fsmount.store.arrays import Array
from fsmount.store.arrays.georeference import Georeference
from fsmount.store.conventions.stated import Annotations, Stated

if TYPE_CHECKING:
    from fsmount.formats.tables.base import Renderer
    from fsmount.store.tables.table import Table


@dataclass(frozen=True)
class Format:
    """All that the mount needs to know to list, serve and take back files of one suffix."""

    layout: Callable[[Array], Layout] | None = None
    """Fetches nothing. Raises `NotOfferedError` for an array that it cannot hold exactly."""
    parse: Callable[[Spool], SavedFile] | None = None
    """Without it, a saved file must have the very header that `layout` gives."""
    render: "Callable[[Table], Renderer] | None" = None
    check_table: "Callable[[Table, bool], bool]" = lambda table, may_read: True
    """Raises `NotOfferedError`. Gives False if it could tell only by reading rows, and may not."""
    is_often_stored: bool = False
    """Beside a table, `NAME.SUFFIX` is free for a real file, and among its parts one hides ours."""
    is_listed: bool = True
    check: Callable[[Array], object] | None = None
    """Refuses the same arrays as `layout`. A listing calls it instead, where that saves work."""
    outline: Callable[[Spool, Array], Outline | None] | None = None
    """Of a file that is still arriving. Raises if its header shows that it cannot fit."""
    annotated: Callable[[Array, Annotations], Layout] | None = None
    """As `layout`, with ImageJ's overlay."""
    is_for: Callable[[Array], bool] = lambda _: True
    """Of other arrays, info.json does not even say why they lack it."""
    place: Callable[[Array], Georeference] | None = None
    """Where its pixels lie on the map, and so those of a saved file that does not say."""


def _on_first_use(name: str) -> Callable[..., Any]:
    """tifffile and pyarrow are slow to import, and most mounts need neither."""
    return lambda *arguments: pkgutil.resolve_name(f"fsmount.formats.{name}")(*arguments)


def _volume(suffix: str, layout: Callable[[Array], Layout], **others: Any) -> Format:
    parse, outline = (_on_first_use(f"volumes.saved:{name}") for name in ("parse", "outline"))
    return Format(layout, partial(parse, suffix), outline=partial(outline, suffix), **others)


_TIFF = Format(
    parse=_on_first_use("tiff.saved:SavedTiff"), outline=_on_first_use("tiff.arriving:outline")
)

FORMATS = {
    "npy": Format(npy.npy_layout, npy.parse, outline=npy.outline),
    "raw": Format(npy.raw_layout),
    "tif": replace(
        _TIFF, layout=imagej.layout, check=imagej.stack_that_fits, annotated=imagej.layout
    ),
    "ome.tif": replace(
        _TIFF, layout=ome_tiff.layout, check=ome_tiff.stack_that_fits, annotated=ome_tiff.layout
    ),
    "geo.tif": replace(
        _TIFF,
        layout=geotiff.layout,
        check=geotiff.grid_that_fits,
        is_for=geotiff.is_map,
        place=geotiff.place_of,
    ),
    "slide.tif": Format(slide.layout, check=slide.stack_that_fits, is_for=slide.is_slide),
    "tiff": _TIFF,
    "ome.tiff": _TIFF,
    "nrrd": _volume("nrrd", nrrd.layout, check=nrrd.dtype_that_fits),
    "nii": _volume("nii", nifti.layout, check=nifti.stack_that_fits),
    "nii.gz": _volume(
        "nii.gz",
        lambda array: Gzipped(nifti.layout(array)),
        check=nifti.stack_that_fits,
        is_listed=False,
    ),
    "mrc": _volume("mrc", mrc.layout),
    "nc": Format(netcdf.layout, check=netcdf_model.check),
    # Time is a record dimension, however large the file.
    "records.nc": Format(netcdf.records_layout, check=netcdf_model.check, is_listed=False),
    "h5": Format(h5.layout, check=h5.in_file_type),
    "csv": Format(render=_on_first_use("tables.lines:Csv")),
    "jsonl": Format(render=_on_first_use("tables.lines:JsonLines")),
    "arrow": Format(render=_on_first_use("tables.arrow:ArrowFile")),
    "tar": Format(render=_on_first_use("tables.tar:WebDataset")),
    "parquet": Format(
        render=_on_first_use("tables.parquet:ParquetFile"),
        check_table=_on_first_use("tables.parquet:check"),
        is_often_stored=True,
    ),
    "xlsx": Format(
        render=_on_first_use("tables.xlsx:Workbook"),
        check_table=_on_first_use("tables.xlsx_limits:check"),
        is_often_stored=True,
    ),
    "excel.csv": Format(render=_on_first_use("tables.lines:ExcelCsv"), is_listed=False),
}


def formats_with(part: Literal["layout", "parse", "render"]) -> dict[str, Any]:
    """That function, by suffix, of each format that has one."""
    return {suffix: made for suffix, each in FORMATS.items() if (made := getattr(each, part))}


def is_listed(suffix: str, chosen: Collection[str] | None) -> bool:
    return FORMATS[suffix].is_listed and (chosen is None or suffix in chosen)


def stated_by(content: Content) -> Stated:
    """What the header says of the first image. Only a TIFF's or a volume's says anything."""
    is_tiff = bytes(content.read(0, min(2, content.size), wait=True) or b"") in (b"II", b"MM")
    module = "tiff.saved_header" if is_tiff else "volumes.saved"
    return _on_first_use(f"{module}:stated_by")(content)
