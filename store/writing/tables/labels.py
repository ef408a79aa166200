"""Hugging Face's class labels in new rows. A number means nothing without its list of names."""

import itertools
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.conventions.huggingface import classes_by_leaf, read_features
from fsmount.store.tables.nested import map_leaves, retyped, with_members
from fsmount.store.tables.table import Table
from fsmount.store.tables.values import is_list, is_text
from fsmount.store.writing.tables import fitting
from fsmount.store.writing.tables.fitting import MisfitError
from fsmount.store.writing.tables.spellings import with_usual_words

_UNLABELLED = -1
_MOST_NAMES_SHOWN = 10


class Labels:
    """Those of one column, which may have them inside lists and structs."""

    def __init__(self, field: pa.Field, feature: Any) -> None:
        self._field = field
        self._classes = classes_by_leaf(feature, field.type)

    def __bool__(self) -> bool:
        return any(self._classes)

    @property
    def field_of_names(self) -> pa.Field:
        """With text in place of each label."""
        classes = iter(self._classes)

        def named(field: pa.Field) -> pa.Field:
            if types.is_struct(field.type) or is_list(field.type):
                return field.with_type(with_members(field.type, named))
            own = list(itertools.islice(classes, len(classes_by_leaf(None, field.type))))
            return field.with_type(pa.string()) if any(own) else field

        return named(self._field)

    def from_typed(self, values: pa.Array, given: Any, first_row: int) -> pa.Array:
        """Text in a file that has types is names."""
        named = self.field_of_names
        is_named = fitting.is_same_family(values.type, named.type)
        fitted = fitting.from_typed(values, named if is_named else self._field, first_row)
        return self.numbered(fitted, given, are_names=True)

    def numbered(self, values: pa.Array, given: Any = None, *, are_names: bool = False) -> pa.Array:
        """By the table's classes. `given` is the feature that the new rows came with.

        Unless `are_names`, text may spell a number too.
        """
        pairs = zip(self._classes, classes_by_leaf(given, self._field.type), strict=True)

        def number(leaf: pa.Array) -> pa.Array:
            ours, theirs = next(pairs)
            if not ours:
                return leaf
            if is_text(leaf.type):
                return self._from_text(leaf, ours, are_names)
            self._require_within(leaf, theirs or ours)
            if not theirs or theirs == ours:
                return leaf
            is_labelled = pc.not_equal(leaf, _UNLABELLED)
            names = pa.array(theirs).take(pc.if_else(is_labelled, leaf, None))
            return pc.if_else(is_labelled, self._from_text(names, ours, True), leaf)

        as_they_were = map_leaves(values, lambda leaf: number(leaf).cast(leaf.type))
        return retyped(as_they_were, self._field.type)

    def _from_text(self, texts: pa.Array, names: Sequence[str], are_names: bool) -> pa.Array:
        by_name = pc.index_in(texts, pa.array(names, texts.type)).cast(pa.int64())
        bare = texts if are_names else with_usual_words(texts, pa.int64())
        by_number = pa.nulls(len(texts), pa.int64())
        if not are_names:
            numbers = pa.array(range(_UNLABELLED, len(names)), pa.int64())
            digits = pc.replace_substring_regex(bare, r"^(-?\d+)\.0*$", r"\1")
            by_number = numbers.take(pc.index_in(digits, numbers.cast(texts.type)))
        if len(doubts := texts.filter(pc.not_equal(by_name, by_number))):
            raise MisfitError(
                f"column {self._field.name!r}: {doubts[0].as_py()!r} is the name of one class and "
                "the number of another; append a Parquet file, with names as text or with numbers"
            )
        found = pc.coalesce(by_name, by_number)
        if len(unknown := bare.filter(pc.and_(found.is_null(), pc.not_equal(bare, "")))):
            raise self._no_class(repr(unknown[0].as_py()), names)
        return found

    def _require_within(self, numbers: pa.Array, names: Sequence[str]) -> None:
        for extreme in pc.min_max(numbers).as_py().values():
            if extreme is not None and not _UNLABELLED <= extreme < len(names):
                raise self._no_class(str(extreme), names)

    def _no_class(self, shown: str, names: Sequence[str]) -> MisfitError:
        listed = ", ".join(f"{n} {name!r:.40}" for n, name in enumerate(names[:_MOST_NAMES_SHOWN]))
        return MisfitError(
            f"column {self._field.name!r}: {shown:.60} is not one of its {len(names)} classes "
            f"({listed}{', ...' * (len(names) > _MOST_NAMES_SHOWN)}); use one, or -1 for none"
        )


def labels_of(table: Table) -> dict[str, Labels]:
    features = read_features(table.schema.metadata)
    found = {field.name: Labels(field, features.get(field.name)) for field in table.schema}
    return {name: labels for name, labels in found.items() if labels}
