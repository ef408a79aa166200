"""Filtering a table whose log can rule out whole files before any of them is opened."""

import abc

from fsmount.store.tables.table import Table
from fsmount.store.tables.views.conditions import Condition
from fsmount.store.tables.views.subsets import Columns, Filtered


class IndexedTable(Table):
    @abc.abstractmethod
    def narrowed(self, condition: Condition) -> Table:
        """Every row that can pass, and perhaps others, in the same order and row groups."""


def filtered(table: Table, condition: Condition) -> Filtered:
    return Filtered(_narrowed(table, condition), condition)


def _narrowed(table: Table, condition: Condition) -> Table:
    """Only through the views that do not number rows."""
    if isinstance(table, IndexedTable):
        return table.narrowed(condition)
    if not isinstance(table, Columns | Filtered):
        return table
    if (base := _narrowed(table.base, condition)) is table.base:
        return table
    if isinstance(table, Columns):
        return Columns(base, table.names)
    return Filtered(base, table.condition)
