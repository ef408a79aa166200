"""Builds the native kernel. pyproject.toml describes the rest of the package."""

from glob import glob

from setuptools import Extension, setup

KERNEL = "store/codecs/kernel"

native = Extension(
    "fsmount.store.codecs.native",
    sources=sorted(glob(f"{KERNEL}/*.c")),
    depends=sorted(glob(f"{KERNEL}/*.h")),
    libraries=["blosc", "deflate", "zstd"],
    # These follow CFLAGS, and so override it. A fused multiply-add would round unlike NumPy.
    extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=off", "-fvisibility=hidden"],
)

setup(ext_modules=[native])
