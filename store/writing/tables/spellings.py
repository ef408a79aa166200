"""How people spell numbers, dates and nulls, turned into the spellings that `fitting` reads.

What `01/02/2024` or `1,234` means depends on the rest of its column, so a file is read twice.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.runtime.jobs import current_job
from fsmount.store.tables.table import whole
from fsmount.store.tables.values import is_number
from fsmount.store.writing.tables.fitting import MisfitError
from fsmount.store.writing.tables.target import Target

_NULLS = ("na", "n/a", "#n/a", "<na>", "null", "none", "nat", "\\n")
_SPACERS = "[ '\u2019\u00a0\u202f]"
_MAY_BE_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[MARK]\d{3}$"
_NEGATIVE = r"^\((\d[^()]*)\)$|^(\d[^-]*)-$"  # as accounts have it
_YEAR_LAST = r"^(?P<a>\d\d?)(?:[-/]|\. ?)(?P<b>\d\d?)(?:[-/]|\. ?)(?P<year>\d{4})\b"
_MONTHS = (
    *("jan(?:uary)?", "feb(?:ruary)?", "mar(?:ch)?", "apr(?:il)?", "may", "june?", "july?"),
    *("aug(?:ust)?", "sep(?:t|tember)?", "oct(?:ober)?", "nov(?:ember)?", "dec(?:ember)?"),
)
_DAY, _GAP = r"(\d\d?)(?:st|nd|rd|th)?", "[-/., ]*"


class Cells(NamedTuple):
    """Some rows, as text under the table's names."""

    spelt: pa.Table
    """As someone wrote them."""
    exact: pa.Table | None = None
    """Where the file itself has a number or a time, which no custom of spelling touches."""


class _Numbers:
    def __init__(self, field: pa.Field) -> None:
        self._field = field
        self.usual_mark = "."
        """The decimal mark that the rest of the file suggests."""
        self.marks: set[str] = set()
        """Decimal marks that some value needs."""
        self._doubts: dict[str, str] = {}
        """For each mark, a value in which it may part thousands or decimals."""
        self._not_integers: set[str] = set()
        """Marks that would leave a fraction in such a value, if they parted decimals."""

    def note(self, texts: pa.Array, first_row: int) -> None:
        is_dotted, is_commaed = (_matches(texts, _number_with(mark)) for mark in ".,")
        if pc.and_not(is_dotted, is_commaed).true_count:
            self.marks.add(".")
        if pc.and_not(is_commaed, is_dotted).true_count:
            self.marks.add(",")
        for mark in ".,":
            is_doubtful = _matches(texts, _MAY_BE_THOUSANDS.replace("MARK", mark))
            if is_doubtful.true_count:
                self._doubts.setdefault(mark, _example(texts, is_doubtful, first_row))
                if pc.ends_with(texts.filter(is_doubtful), "000").false_count:
                    self._not_integers.add(mark)

    @functools.cached_property
    def _mark(self) -> str:
        if self.marks:
            return "." if "." in self.marks else ","
        if self._not_integers - {self.usual_mark} and types.is_integer(self._field.type):
            return self.usual_mark
        if doubt := self._doubts.get(",") or (self.usual_mark == "," and self._doubts.get(".")):
            raise MisfitError(
                f"column {self._field.name!r}: the mark in {doubt} may part decimals or "
                "thousands; write all numbers like 1234.5, and separate the cells with commas"
            )
        return "."

    def respell(self, texts: pa.Array) -> pa.Array:
        mark = self._mark
        if not _matches(texts, r"[^-+.0-9]" if mark == "." else r"[^-+0-9]").true_count:
            return texts
        bare = pc.replace_substring_regex(texts, f"[{'.,'.replace(mark, '')}]|{_SPACERS}", "")
        bare = pc.replace_substring(pc.replace_substring(bare, ",", "."), "\u2212", "-")
        return pc.if_else(_matches(texts, _number_with(mark)), bare, texts)


class _Dates:
    def __init__(self, field: pa.Field) -> None:
        self._name = field.name
        self._examples: dict[str, str] = {}

    def note(self, texts: pa.Array, first_row: int) -> None:
        parts = pc.extract_regex(texts, _YEAR_LAST)
        a, b = (pc.struct_field(parts, name).cast(pa.int8()) for name in "ab")
        signs = {"day": pc.greater(a, 12), "month": pc.greater(b, 12), "any": pc.not_equal(a, b)}
        for first, shows in signs.items():
            if shows.true_count:
                self._examples.setdefault(first, _example(texts, shows, first_row))

    def respell(self, texts: pa.Array) -> pa.Array:
        return pc.replace_substring_regex(texts, _YEAR_LAST + ",?", self._order())

    def _order(self) -> str:
        day, month, doubt = map(self._examples.get, ("day", "month", "any"))
        if day and month:
            cause = f"{day} has its day first, but {month} its month"
        elif doubt and not (day or month):
            cause = f"{doubt} may have its day or its month first, and no other row tells"
        else:
            return r"\3-\1-\2" if month else r"\3-\2-\1"
        raise MisfitError(f"column {self._name!r}: {cause}; write dates like 2017-01-16")


def respelt(
    read: Callable[[], Iterable[Cells]], target: Target, usual_mark: str = "."
) -> Iterator[pa.Table]:
    """`usual_mark` is the decimal mark that goes with the file's separator."""
    schema = target.schema
    customs: dict[str, _Numbers | _Dates] = {
        field.name: _Numbers(field) if is_number(field.type) else _Dates(field)
        for field in schema
        if is_number(field.type) or types.is_date(field.type) or types.is_timestamp(field.type)
    }
    first_row = 0
    for cells in read() if customs else ():
        for name in customs.keys() & cells.spelt.column_names:
            texts = with_usual_words(whole(cells.spelt[name]), schema.field(name).type)
            customs[name].note(texts, first_row)
        first_row += len(cells.spelt)
        current_job().note_progress()
    numbers = [custom for custom in customs.values() if isinstance(custom, _Numbers)]
    has_decimal_commas = any(column.marks == {","} for column in numbers)
    for column in numbers:
        column.usual_mark = "," if has_decimal_commas else usual_mark
    for spelt, exact in read():
        columns = {}
        for name in spelt.column_names:
            texts = with_usual_words(whole(spelt[name]), schema.field(name).type)
            texts = customs[name].respell(texts) if name in customs else texts
            target.check_spellings(name, texts)
            columns[name] = texts if exact is None else pc.coalesce(whole(exact[name]), texts)
        yield pa.table(columns)


def with_usual_words(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    """In a column of text every word stays, since NA may be Namibia."""
    if not (is_number(kind) or types.is_temporal(kind) or types.is_boolean(kind)):
        return texts
    texts = pc.utf8_trim_whitespace(texts)
    words, nulls = pc.ascii_lower(texts), [*_NULLS, *["nan"] * (not types.is_floating(kind))]
    texts = pc.if_else(pc.is_in(words, pa.array(nulls)), pa.scalar(None, texts.type), texts)
    if types.is_boolean(kind):
        for pattern, value in (("yes|y|t", "true"), ("no|n|f", "false")):
            texts = pc.replace_substring_regex(texts, f"(?i)^({pattern})$", value)
    elif is_number(kind) and _matches(texts, _NEGATIVE).true_count:
        texts = pc.replace_substring_regex(texts, _NEGATIVE, r"-\1\2")
    elif types.is_temporal(kind) and not types.is_duration(kind):
        if _matches(texts, r"(?i)\d[ \x{202f}]?[ap]\.?m").true_count:
            texts = _on_a_clock_of_24_hours(texts)
        if _matches(texts, "[A-Za-z]{3}").true_count:
            texts = _with_months_as_numbers(texts)
    return texts


def _with_months_as_numbers(texts: pa.Array) -> pa.Array:
    """And with the year first. The names are English."""
    texts = pc.replace_substring_regex(texts, r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", "")
    for number, month in enumerate(_MONTHS, 1):
        forms = (
            (rf"{_DAY}(?: of)?{_GAP}{month}{_GAP}(\d{{4}})", rf"\2-{number}-\1"),
            (rf"{month}{_GAP}{_DAY}[-/., ]+(\d{{4}})", rf"\2-{number}-\1"),
            (rf"(\d{{4}}){_GAP}{month}{_GAP}{_DAY}", rf"\1-{number}-\2"),
        )
        for pattern, replacement in forms:
            texts = pc.replace_substring_regex(texts, rf"(?i)^{pattern}\b,?", replacement)
    return texts


def _on_a_clock_of_24_hours(texts: pa.Array) -> pa.Array:
    for hour in range(1, 13):
        for half, start in (("a", 0), ("p", 12)):
            pattern = rf"(?i)(^|\s)0?{hour}(:[0-9:.]+)[ \x{{202f}}]?{half}\.?m\.?"
            texts = pc.replace_substring_regex(texts, pattern, rf"\1{hour % 12 + start:02}\2")
    return texts


def _number_with(decimal_mark: str) -> str:
    group = f"[{'.,'.replace(decimal_mark, '')}]"
    whole_part = rf"[1-9]\d{{0,2}}(({group}\d{{3}})+|({_SPACERS}\d{{3}})+)|\d*"
    return rf"^[-+\x{{2212}}]?({whole_part})([{decimal_mark}]\d*)?([eE][-+]?\d+)?$"


def _example(texts: pa.Array, is_one: pa.Array, first_row: int) -> str:
    row = pc.index(is_one, True).as_py()
    return f"{texts[row].as_py()!r:.40} (data row {first_row + row + 1})"


def _matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, pattern)
