"""Lists and dicts as Python and NumPy print them, which is how pandas puts them in a cell."""

import ast
import json
import re
from typing import Any

_TOKEN = re.compile(
    r"""\s*(?:(?P<text>'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
    r"|(?P<number>[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf))(?=[\s,:\])}])"
    r"|(?P<word>None|<NA>|nan|(?:np\.)?(?:True|False)_?)(?=[\s,:\])}])"
    r"|(?P<call>(?:array|list|Decimal|np\.(?:str_|u?int\d+|float\d+))\()"
    r"|(?P<dtype>,\s*dtype=[^\s()]+(?=\)))"
    r"|(?P<mark>[\[\]{}(),:]))"
)
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_MAY_BE_ROUNDED = re.compile(r"\.\d{8}")  # NumPy prints no more decimals than these


class _Number(str):
    __slots__ = ()


def read_cell(text: str) -> Any:
    """JSON, or else Python's print. Fractions stay text. Raises `ValueError`."""
    try:
        return json.loads(text, parse_float=str)
    except ValueError:
        return _Printed(text).whole()


class _Printed:
    """Python's own parser would join the items of NumPy's `['a' 'b']`."""

    def __init__(self, text: str) -> None:
        tokens, position = [], 0
        while position < len(text):
            if not (token := _TOKEN.match(text, position)):  # such as NumPy's `...`
                raise ValueError
            if (kind := token.lastgroup) and kind != "dtype":
                tokens.append((kind, token[kind]))
            position = token.end()
        self._left = [("end", ""), *reversed(tokens)]

    def whole(self) -> Any:
        value = self._value(is_in_array=False)
        if len(self._left) > 1:
            raise ValueError
        return value

    def _skips(self, mark: str) -> bool:
        if is_next := self._left[-1] == ("mark", mark):
            self._left.pop()
        return is_next

    def _require(self, mark: str) -> None:
        if not self._skips(mark):
            raise ValueError

    def _value(self, *, is_in_array: bool) -> Any:
        kind, token = self._left.pop()
        if kind == "text":
            try:
                return ast.literal_eval(token) if "\\" in token else token[1:-1]
            except SyntaxError:
                raise ValueError from None
        if kind == "number":
            return _Number(token)
        if kind == "word":
            is_true, is_false = "True" in token, "False" in token
            return is_true if is_true or is_false else float(token) if token == "nan" else None
        if kind == "call":
            value = self._value(is_in_array=token == "array(")
            self._require(")")
            return value
        if token == "{":
            return self._dict()
        if token not in _CLOSERS:
            raise ValueError
        return self._list(_CLOSERS[token], is_in_array)

    def _list(self, closer: str, is_in_array: bool) -> list[Any]:
        items, have_commas = [], set[bool]()
        while not self._skips(closer):
            items.append(self._value(is_in_array=is_in_array))
            has_comma = self._skips(",")
            if self._left[-1] != ("mark", closer):
                have_commas.add(has_comma)
        numbers = (item for item in items if isinstance(item, _Number))
        is_numpys = is_in_array or False in have_commas
        if len(have_commas) > 1 or (is_numpys and any(map(_MAY_BE_ROUNDED.search, numbers))):
            raise ValueError
        return items

    def _dict(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        while not self._skips("}"):
            if found:
                self._require(",")
            key = self._value(is_in_array=False)
            if not isinstance(key, str) or key in found:
                raise ValueError
            self._require(":")
            found[key] = self._value(is_in_array=False)
        return found
