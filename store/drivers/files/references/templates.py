"""The Jinja templates of version 1. They are parsed, and never run as code."""

import ast
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from fsmount.store.errors import MetadataError

Value = int | str
_LONGEST_TEXT, _LARGEST_NUMBER = 4096, 1 << 63
_PLACE = re.compile(r"\{\{(.*?)\}\}", re.DOTALL)
_NO_EXPRESSION = re.compile(r"\{[%#]|\{\{[-+]|-\}\}")
_PERCENT_FORMAT = re.compile(r"(?:[^%]|%%|%0?[0-9]{0,2}[dsx])*")
_BRACE_FORMAT = re.compile(r"(?:[^{}]|\{(?::0?[0-9]{0,2}[dsx]?)?\})*")
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def render(template: str, names: Mapping[str, Value]) -> str:
    """A name whose value is a template itself is called, with its own names as keywords."""
    if len(template) > _LONGEST_TEXT:
        raise MetadataError(f"a template is over the limit of {_LONGEST_TEXT:,} characters")

    def fill(place: re.Match[str]) -> str:
        source = place[1].strip()
        # kerchunk numbers its templates with names that are no identifiers, such as `0` and `in`.
        return str(_named(source, names) if source in names else _value(_parse(source), names))

    try:
        if _NO_EXPRESSION.search(template):
            raise ValueError("statements, comments and the trimming of spaces are not followed")
        return str(_bounded(_PLACE.sub(fill, template)))
    except (
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        SyntaxError,
        RecursionError,
    ) as error:
        raise MetadataError(f"the template {template[:200]!r} cannot be used: {error}") from None


@functools.lru_cache(256)
def _parse(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def _value(node: ast.expr, names: Mapping[str, Value]) -> Value:
    match node:
        case ast.Constant(int() | str() as value):
            return _bounded(value)
        case ast.Name(name):
            return _named(name, names)
        case ast.UnaryOp(ast.USub(), operand):
            return _combined(0, ast.Sub(), _value(operand, names))
        case ast.BinOp(
            ast.Constant() as text, ast.BitOr(), ast.Call(ast.Name("format"), values, [])
        ) | ast.BinOp(text, ast.Mod(), ast.Tuple(values)):
            return _formatted(_value(text, names), [_value(each, names) for each in values])
        case ast.BinOp(left, how, right):
            return _combined(_value(left, names), how, _value(right, names))
        case ast.Call(ast.Attribute(ast.Constant(str() as text), "format"), values, []):
            if _BRACE_FORMAT.fullmatch(text):
                return _bounded(text.format(*(_value(each, names) for each in values)))
        case ast.Call(ast.Name(name), [], keywords) if isinstance(inner := names.get(name), str):
            # It sees only these, and none is a template, so calls cannot go round in a circle.
            given = {str(each.arg): _value(each.value, names) for each in keywords}
            if "{{" in inner and not any("{{" in str(value) for value in given.values()):
                return render(inner, given)
    raise ValueError("only names, whole numbers, + - * // % and simple formats are understood")


def _named(name: str, names: Mapping[str, Value]) -> Value:
    if name not in names or "{{" in str(names[name]):
        raise ValueError(f"{name} has no value")
    return _bounded(names[name])


def _combined(left: Value, how: ast.operator, right: Value) -> Value:
    if isinstance(left, int) and isinstance(right, int) and type(how) in _ARITHMETIC:
        return _bounded(_ARITHMETIC[type(how)](left, right))
    if isinstance(how, ast.Add) and isinstance(left, str) and isinstance(right, str):
        return _bounded(left + right)
    if isinstance(how, ast.Mod):
        return _formatted(left, [right])
    raise ValueError("only whole numbers take + - * // %, and texts +")


def _formatted(text: Value, values: list[Value]) -> Value:
    if not (isinstance(text, str) and _PERCENT_FORMAT.fullmatch(text)):
        raise ValueError("a format may have only %d, %s and %x, with widths of two digits")
    return _bounded(text % tuple(values))


def _bounded(value: Any) -> Value:
    if len(value) > _LONGEST_TEXT if isinstance(value, str) else abs(value) >= _LARGEST_NUMBER:
        raise ValueError("a value is too large")
    return value
