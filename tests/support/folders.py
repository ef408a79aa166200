"""What the tests of folders of parts share."""

import io
import json

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from fsmount.saving.destinations.new_rows import NewRows
from tests.support.staging import Saver, written_by


def offline_duckdb():
    settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    return duckdb.connect(config=settings | {"threads": 1})


class Folders(Saver):
    def rows(self, folder):
        return pa.ipc.open_file(io.BytesIO(self.read(f"{folder}/data.arrow"))).read_all()

    def column(self, folder, name="v"):
        return self.rows(folder)[name].to_pylist()

    def info(self, folder):
        return json.loads(self.read(f"{folder}/info.json"))

    def append(self, folder, rows, stated_ns=None, name="new.csv"):
        """Text, a function that writes a file, or columns."""
        if isinstance(rows, str):
            data = rows.encode()
        elif callable(rows):
            data = written_by(rows)
        else:
            name, data = "new.parquet", written_by(lambda to: pq.write_table(pa.table(rows), to))
        spool = self.spool(data)
        spool.may_grow = False
        with self.committing() as transaction:
            NewRows(self.node(f"{folder}/append"), name, stated_ns).stage(spool, transaction, None)
