"""Saves without a kernel, for tests of what a file means."""

import contextlib
import functools
import io

import numpy as np
import pytest
import tifffile
import zarr

from fsmount.config.options import Options
from fsmount.formats.layout import Literal
from fsmount.formats.spool import Spool
from fsmount.paths.opening import open_source
from fsmount.paths.stored import top_of
from fsmount.saving.destinations.outputs import output_in
from fsmount.saving.destinations.over_files import OverFile
from fsmount.store.writing.transactions.committer import Committer
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.folders import DatasetFolder
from tests.support.unmounted import Tree


class Saver(Tree):
    """Looks at the store afresh for every path."""

    def __init__(self, location, engine):
        self.engine = engine
        self.source = open_source(str(location), Options(writable=True, single_writer=True), engine)
        self.catalog = self.source.catalog

    @property
    def top(self):
        self.catalog.refresh()
        return DatasetFolder(top_of(self.source))

    def names(self, folder=""):
        return sorted(name for name, _ in self.node(folder).entries())

    def axes(self, folder):
        """The scale, unit and origin of each."""
        axes = self.node(folder).path.array.description.axes
        return {axis.name: (axis.scale, axis.unit, axis.origin) for axis in axes}

    def destination(self, path):
        folder, _, name = path.rpartition("/")
        return output_in(self.node(folder), name) or OverFile(self.node(path))

    def spool(self, data=b""):
        spool = Spool(self.engine.spill.folder)
        spool.write(0, data)
        return spool

    @contextlib.contextmanager
    def committing(self):
        with Transaction(self.engine) as transaction:
            yield transaction
            Committer(self.engine).commit(transaction)
        self.catalog.refresh()

    def save(self, path, data, as_read=None):
        """Gives the keys of the documents that it staged."""
        destination, spool = self.destination(path), self.spool(data)
        destination.check(spool, range(len(data)))
        with self.committing() as transaction:
            destination.stage(spool, transaction, Literal(as_read) if as_read else None)
            return [document.key for document in transaction.documents]


def written_by(write, *arguments, **settings):
    file = io.BytesIO()
    write(file, *arguments, **settings)
    return file.getvalue()


as_npy = functools.partial(written_by, np.save)
as_tiff = functools.partial(written_by, tifffile.imwrite)


def as_imagej_tiff(values, axes, size=None, **fields):
    """`size` is that of a pixel, in microns unless `unit` says otherwise."""
    metadata = {"axes": axes, **({"unit": "um"} if size else {}), **fields}
    resolution = size and (1 / size, 1 / size)
    return as_tiff(values, imagej=True, resolution=resolution, metadata=metadata)


@pytest.fixture
def root(tmp_path):
    zarr.create_group(tmp_path / "root")
    return tmp_path / "root"


@pytest.fixture
def saver(root, engine):
    return Saver(root, engine)
