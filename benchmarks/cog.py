"""A Cloud-Optimised GeoTIFF through the mount beside GDAL: whole, and a crop 30 ms away."""

import functools
import itertools
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

from benchmarks import distant_server, harness
from tests.support.rasters import UTM

EDGE = 16384
CROP = slice(5000, 9096), slice(3000, 7096)
CODINGS = {
    "DEFLATE": {"compress": "deflate"},
    "DEFLATE with a predictor": {"compress": "deflate", "predictor": "yes"},
    "LZW": {"compress": "lzw"},
}
# With these GDAL looks for no sidecars. It decodes on one core unless it is told otherwise.
_GDAL_AT_ITS_BEST = {"GDAL_NUM_THREADS": "ALL_CPUS", "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}
_GDAL_AS_IT_COMES = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}
_visits = itertools.count()


def terrain(edge: int) -> np.ndarray:
    """Hills with four bits of noise. 512 MiB at the usual size."""
    hills = (2000 + 900 * np.sin(np.arange(edge) / 300)).astype(np.uint16)
    heights = np.random.default_rng(0).integers(0, 16, (edge, edge), dtype=np.uint16)
    heights += hills
    heights += hills[:, None] // 2
    return heights


def write(path: Path, values: np.ndarray, coding: dict[str, str]) -> None:
    height, width = values.shape
    grid = {"height": height, "width": width, "crs": "EPSG:32633", "transform": UTM}
    settings = {"num_threads": "all_cpus", "resampling": "nearest", **coding}
    with rasterio.open(path, "w", "COG", count=1, dtype=values.dtype, **grid, **settings) as file:
        file.write(values, 1)


def time_mount(source: object, view: str, expected: np.ndarray) -> float:
    with harness.fresh_mount(source) as mount:
        return harness.time_read(mount / f"{view}data.npy", expected)


def time_gdal(source: object, window: Window | None, settings: dict[str, str]) -> float:
    """Like the mount, it has the file open before the clock starts."""
    if window:  # it keeps what it has fetched, by URL
        source = f"{source}?visit={next(_visits)}"
    with rasterio.Env(**settings), rasterio.open(source) as file:
        return harness.timed(lambda: file.read(1, window=window))


def measure(name: str, source: object, values: np.ndarray, crop: tuple[slice, ...] = ()) -> None:
    sides = zip("yx", crop, strict=False)
    view = "".join(f"{axis}_{part.start}-{part.stop}/" for axis, part in sides)
    ours = functools.partial(time_mount, source, view, np.ascontiguousarray(values[crop]))
    gdal = functools.partial(time_gdal, source, Window.from_slices(*crop) if crop else None)
    ratio = harness.compare(name, ours, lambda: gdal(_GDAL_AS_IT_COMES))
    harness.verdict(f"{name}, x GDAL", ratio, at_least=1)
    ratio = harness.compare(f"{name}, all cores", ours, lambda: gdal(_GDAL_AT_ITS_BEST))
    harness.report(f"{name}, x GDAL on all cores", ratio)


def main(edge: int = EDGE, crop: tuple[slice, slice] = CROP) -> None:
    values = terrain(edge)
    for name, coding in CODINGS.items():
        with harness.scratch() as folder, distant_server.serving(folder) as url:
            write(folder / "map.tif", values, coding)
            measure(f"a COG in {name}, local", folder / "map.tif", values)
            measure(f"a crop of a COG in {name}, 30 ms away", f"{url}/map.tif", values, crop)


if __name__ == "__main__":
    main()
