"""The names of table views."""

import re
from collections.abc import Callable
from fractions import Fraction

import pyarrow as pa

from fsmount import names
from fsmount.store.conventions.huggingface import class_names
from fsmount.store.errors import ViewError
from fsmount.store.tables.table import Table
from fsmount.store.tables.values import bare_type, parse_value
from fsmount.store.tables.views.conditions import OPERATORS, Comparison, Condition, IsNull, Split
from fsmount.store.tables.views.narrowing import filtered
from fsmount.store.tables.views.ngram import Ngrams
from fsmount.store.tables.views.shuffle import Shuffled
from fsmount.store.tables.views.subsets import Columns, Filtered, Rows, Shard

_UNSIGNED = r"[0-9]{1,19}(?:\.[0-9]{1,19})?"
_TESTS = (*OPERATORS, "in", "null", "notnull")


def apply_view(table: Table, name: str) -> Table:
    operator, _, rest = name.partition("_")
    if operator not in _OPERATORS or not rest:
        known = ", ".join(f"{operator}_" for operator in _OPERATORS)
        raise ViewError(f"{name!r} is no file or view of a table; views start with {known}")
    return _OPERATORS[operator](table, rest)


def _column_list(table: Table, text: str) -> list[str]:
    listed = [text] if text in table.names else [_column(table, n) for n in text.split("+")]
    return [table.field(name).name for name in listed]


def _column(table: Table, text: str) -> str:
    return text if text in table.names else names.unescape(text)


def _leading_column(table: Table, text: str, ending: str) -> tuple[pa.Field, str]:
    """The longest column name after which the rest has the form `ending`."""
    cuts = [at for at, character in enumerate(text + "_") if character == "_"]
    fitting = [at for at in cuts if re.fullmatch(ending, text[at + 1 :], re.DOTALL)]
    for at in [*reversed(fitting), *reversed(cuts)]:
        if (name := _column(table, text[:at])) in table.names:
            return table.field(name), text[at + 1 :]
    return table.field(names.unescape(text[: (fitting or cuts)[0]])), ""


def _drop(table: Table, text: str) -> Table:
    dropped = set(_column_list(table, text))
    return Columns(table, [name for name in table.names if name not in dropped])


def _rows(table: Table, text: str) -> Table:
    # Under a filter, counting stops as soon as the range is known to fit.
    closed = re.match(r"[0-9]+(?:-|to)([0-9]+)", text)
    enough = names.parse_count(closed[1]) + ("to" in closed[0]) if closed else None
    rows = names.parse_index_range(text, int(table.starts(enough)[-1]), "the table")
    if rows is None:
        raise ViewError(f"{text!r} is not a range of rows, such as 0-1000")
    return Rows(table, rows)


def _where(table: Table, text: str) -> Table:
    field, rest = _leading_column(table, text, rf"(?:not)?null|(?:{'|'.join(OPERATORS)}|in)_.*")
    return filtered(table, _condition(field, rest, class_names(table, field.name)))


def _condition(field: pa.Field, text: str, classes: list[str]) -> Condition:
    if text in ("null", "notnull"):
        return IsNull(field.name, text == "null")
    operator, has_value, value = text.partition("_")
    if not has_value or operator not in (*OPERATORS, "in"):
        raise ViewError(f"after column {field.name!r} comes one of {', '.join(_TESTS)}")
    if pa.types.is_nested(kind := bare_type(field.type)) or pa.types.is_null(kind):
        raise ViewError(f"column {field.name!r} is {kind}, which has only null and notnull")
    texts = value.split("+") if operator == "in" else [value]
    operands = pa.concat_arrays([_operand(field, text, classes) for text in texts])
    return Comparison(field.name, "eq" if operator == "in" else operator, operands)


def _operand(field: pa.Field, text: str, classes: list[str]) -> pa.Array:
    """A class's name comes before a number, as it does among the folders of `by_LABEL/`."""
    name = names.from_file_name(text, classes)
    try:
        spelled = names.unescape(text) if name is None else str(classes.index(name))
        return parse_value(spelled, field.type)
    except ValueError as error:
        known = ", ".join(classes[:20]) + ", ..." * (len(classes) > 20)
        hint = f", nor one of its classes: {known}" if classes else ""
        raise ViewError(f"column {field.name!r}: {error}{hint}") from None


def _split(table: Table, text: str) -> Table:
    form = rf"({_UNSIGNED})-({_UNSIGNED})"
    field, rest = _leading_column(table, text, form)
    if not (match := re.fullmatch(form, rest)):
        raise ViewError(f"after column {field.name!r} comes a range of percent, such as 0-80")
    return Filtered(table, Split(field, float(match[1]), float(match[2])))


def _shard(table: Table, text: str) -> Table:
    if not (match := re.fullmatch(r"([0-9]+)of([0-9]+)(_even)?", text)):
        raise ViewError("a shard is named like shard_0of8 or shard_0of8_even")
    index, count = names.parse_count(match[1]), names.parse_count(match[2])
    return Shard(table, index, count, even=bool(match[3]))


def _ngram(table: Table, text: str) -> Table:
    length, _, rest = text.partition("_")
    form = rf"(?:gap({_UNSIGNED}))?((?:^|_)disjoint)?"
    field, rest = _leading_column(table, rest, form)
    if not (match := re.fullmatch(form, rest)):
        raise ViewError(f"after column {field.name!r} may come _gap4, _disjoint or both")
    gap = Fraction(match[1]) if match[1] else None
    return Ngrams(table, names.parse_count(length), field.name, gap, disjoint=bool(match[2]))


_OPERATORS: dict[str, Callable[[Table, str], Table]] = {
    "cols": lambda table, text: Columns(table, _column_list(table, text)),
    "drop": _drop,
    "rows": _rows,
    "where": _where,
    "split": _split,
    "shuffle": lambda table, text: Shuffled(table, names.parse_count(text)),
    "shard": _shard,
    "ngram": _ngram,
}
