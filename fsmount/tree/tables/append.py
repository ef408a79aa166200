"""`append/`: a file saved here becomes new rows of the table, and then leaves the folder."""

from typing import TYPE_CHECKING, Any

from fsmount.paths.base import Source
from fsmount.tree.nodes import Folder

if TYPE_CHECKING:
    from fsmount.store.drivers.parquet.table import StoredTable


class AppendFolder(Folder):
    def __init__(self, source: Source, table: "StoredTable") -> None:
        self.source, self.table = source, table

    def explain(self) -> dict[str, Any]:
        return {"kind": "folder that appends .parquet, .arrow and .csv files to the table"}
