"""The one list of the file formats that are sources, and of those that we only know by name."""

import pkgutil
import re
from dataclasses import dataclass

from fsmount.store.catalog import Catalog
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.drivers.registry import open_catalog

_START_BYTES = 4096


@dataclass(frozen=True)
class FileFormat:
    name: str
    suffixes: tuple[str, ...]
    """A listing goes by these alone, as it opens no file."""
    start: bytes | None = None
    """A pattern for its first bytes. These win over a suffix."""
    opener: str = ""
    """In this package, what makes a store of a `SourceFile`. Mostly an `Inside`."""
    next_step: str = ""
    """For a format that we do not read."""
    is_listed: bool = True
    """Otherwise its suffixes are those of other things too."""


_BY_BIOFORMATS = "convert it to OME-Zarr with bioformats2raw, or to OME-TIFF with bfconvert"
_HDF5 = (".h5", ".hdf5", ".he5", ".ims", ".nxs", ".nc", ".nc4")
_TIFF = (".tif", ".tiff", ".btf", ".tf8", ".svs", ".ndpi", ".scn", ".qptiff", ".lsm", ".stk")
_MRC = (".mrc", ".mrcs", ".mrc.gz", ".map.gz", ".mrc.bz2", ".map.bz2")

FILE_FORMATS = [
    # HDF5 may follow a user block, such as MATLAB's.
    FileFormat("HDF5", _HDF5, rb"(|.{512}|.{1024}|.{2048})\x89HDF\r\n\x1a\n", "hdf5.inside:Hdf5"),
    FileFormat("NetCDF", (".nc", ".cdf"), rb"CDF[\1\2\5]", "netcdf3:Netcdf3"),
    FileFormat("TIFF", _TIFF, rb"II[*+]\0|MM\0[*+]", "tiff.inside:Tiff"),
    FileFormat("NumPy", (".npy",), rb"\x93NUMPY", "npy:Npy"),
    FileFormat("NRRD", (".nrrd", ".nhdr"), rb"NRRD000", "nrrd:Nrrd"),
    FileFormat("NIfTI", (".nii", ".nii.gz"), rb".{344}n[+i]1\0|.{4}n[+i]2\0", "nifti:Nifti"),
    FileFormat("MRC", _MRC, rb".{208}MAP[ \0]", "mrc:Mrc"),
    FileFormat("PNG", (".png",), rb"\x89PNG", "png:Png", is_listed=False),
    FileFormat(
        "kerchunk",
        (".json",),
        rb'\s*\{\s*"',
        "references.json_form:JsonReferences",
        is_listed=False,
    ),
    FileFormat("CZI", (".czi",), rb"ZISRAWFILE", next_step=_BY_BIOFORMATS),
    FileFormat("ND2", (".nd2",), rb"\xda\xce\xbe\x0a", next_step=_BY_BIOFORMATS),
    FileFormat("Leica LIF", (".lif",), next_step=_BY_BIOFORMATS),
    FileFormat("Olympus", (".oib", ".oir", ".vsi"), next_step=_BY_BIOFORMATS),
    FileFormat("DICOM", (".dcm",), rb".{128}DICM", next_step="convert it to NIfTI with dcm2niix"),
    FileFormat(
        "GRIB",
        (".grib", ".grib2", ".grb", ".grb2"),
        rb"GRIB",
        next_step="convert it to NetCDF with cdo -f nc4 copy IN OUT.nc",
    ),
    FileFormat(
        "HDF4", (".hdf4",), rb"\x0e\x03\x13\x01", next_step="convert it to HDF5 with h4toh5"
    ),
]


def listed_suffixes() -> tuple[str, ...]:
    readable = (each for each in FILE_FORMATS if each.opener and each.is_listed)
    return tuple(suffix for each in readable for suffix in each.suffixes)


def format_named_by(name: str) -> FileFormat | None:
    return next((each for each in FILE_FORMATS if name.lower().endswith(each.suffixes)), None)


def format_shown_by(file: SourceFile) -> FileFormat | None:
    start = bytes(file.read(0, _START_BYTES))
    return next((f for f in FILE_FORMATS if f.start and re.match(f.start, start, re.DOTALL)), None)


def open_file(file: SourceFile) -> Catalog:
    """Raises `MetadataError` for a file that is no source, with what to do about it."""
    if (format := format_shown_by(file) or format_named_by(file.name)) is None:
        raise file.refusal("it is a file of no format that fsmount reads")
    if not format.opener:
        raise file.refusal(f"fsmount does not read {format.name} files; {format.next_step}")
    if not file.stat.size:
        raise file.refusal("it is empty")
    store = pkgutil.resolve_name(f"{__package__}.{format.opener}")(file)
    return store.catalog if isinstance(store, Inside) else open_catalog(store, file.engine)
