import io

import numpy as np

from fsmount.formats.spool import Spool
from fsmount.formats.spool_source import as_source
from fsmount.store.arrays import everything
from fsmount.store.drivers.files.formats import open_file


def test_a_spool_is_read_as_it_is_now(tmp_path, engine):
    spool = Spool(tmp_path)
    for values in (np.arange(6).reshape(2, 3), np.arange(6, 12).reshape(2, 3)):
        np.save(file := io.BytesIO(), values)
        spool.write(0, file.getvalue())
        array = open_file(as_source(spool, engine, "a.npy")).open("")
        np.testing.assert_array_equal(array.read(everything(array.shape)), values)
