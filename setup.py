"""Builds the native code. pyproject.toml describes the rest of the package."""

from glob import glob

from setuptools import Extension, setup

KERNEL = "store/codecs/kernel"

native = Extension(
    "fsmount.store.codecs.native",
    sources=sorted(glob(f"{KERNEL}/*.c")),
    depends=sorted(glob(f"{KERNEL}/*.h")),
    libraries=["blosc", "deflate", "m", "zstd"],
    # These follow CFLAGS, and so override it.
    extra_compile_args=[
        "-O3",
        "-std=gnu11",
        "-fvisibility=hidden",
        "-ffp-contract=off",  # a fused multiply-add would round unlike NumPy
        "-fno-trapping-math",  # changes no value, and lets loops that compare floats be vectorised
    ],
)

parquet_pages = Extension(
    "fsmount.store.drivers.parquet.pages._scan", ["store/drivers/parquet/pages/_scan.c"]
)

setup(ext_modules=[native, parquet_pages])
