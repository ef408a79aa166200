"""Petastorm's schema, read from its pickle's opcodes. Nothing in it is imported or called."""

import json
import pickletools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fsmount.store.tables.declared import Declared

PREFIX = b"dataset-toolkit."
SCHEMA_KEY = b"dataset-toolkit.unischema.v1"
ROW_GROUPS_KEY = b"dataset-toolkit.num_row_groups_per_file.v1"
MOST_PICKLE_BYTES = 4 << 20

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_SHORT_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES")


@dataclass(eq=False)
class _Global:
    name: str


@dataclass(eq=False)
class _Record:
    """An object that the pickle would have built, or a container: just what went into it."""

    maker: Any = None
    arguments: Any = ()
    items: list[Any] = field(default_factory=list)
    """For a mapping, keys and values in turn."""
    state: Any = None


def read_schema(pickled: bytes) -> dict[str, Declared]:
    """Raises `ValueError` unless it is a Unischema."""
    if len(pickled) > MOST_PICKLE_BYTES:
        raise ValueError(f"it is over the limit of {MOST_PICKLE_BYTES >> 20} MiB")
    try:
        fields = _entry(_replay(pickled).state, "_fields")
        return dict(map(_declare, _values_of(fields)))
    except (LookupError, AttributeError, TypeError) as error:
        raise ValueError(f"it is not a Unischema ({type(error).__name__})") from None


def with_row_groups(footer: bytes, counts: dict[str, int]) -> bytes:
    """`_common_metadata`, with these parts in its index of row groups."""
    schema = pq.read_schema(pa.BufferReader(footer))
    index = json.dumps(json.loads(schema.metadata[ROW_GROUPS_KEY]) | counts).encode()
    sink = pa.BufferOutputStream()
    pq.write_metadata(schema.with_metadata(schema.metadata | {ROW_GROUPS_KEY: index}), sink)
    return sink.getvalue().to_pybytes()


def _replay(pickled: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(count: int | None = None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        taken, stack[start:] = stack[start:], []
        return taken

    for opcode, argument, _ in pickletools.genops(pickled):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL":
                stack.append(_Global(str(argument).split()[-1]))
            case "STACK_GLOBAL":
                stack.append(_Global(pop(2)[1]))
            case "TUPLE" | "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop(_SHORT_TUPLES.get(name))))
            case "LIST" | "DICT":
                stack.append(_Record(items=pop()))
            case "EMPTY_LIST" | "EMPTY_DICT" | "EMPTY_SET":
                stack.append(_Record())
            case "APPEND" | "SETITEM" | "APPENDS" | "SETITEMS" | "ADDITEMS":
                items = pop({"APPEND": 1, "SETITEM": 2}.get(name))
                stack[-1].items += items
            case "REDUCE" | "NEWOBJ":
                stack.append(_Record(*pop(2)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if any(kind in name for kind in _LITERALS):
                stack.append(argument)
            case _:
                raise ValueError(f"it uses the pickle opcode {name}")
    return stack[-1]


def _entry(mapping: _Record, key: str) -> Any:
    pairs = zip(mapping.items[::2], mapping.items[1::2], strict=False)
    return {name: value for name, value in pairs if isinstance(name, str)}[key]


def _values_of(ordered: _Record) -> Iterator[_Record]:
    """Python 2 gave an OrderedDict its pairs as an argument; Python 3 sets them afterwards."""
    for pair in ordered.arguments[0].items if ordered.arguments else ():
        yield (pair if isinstance(pair, tuple) else pair.items)[1]
    yield from ordered.items[1::2]


def _declare(record: _Record) -> tuple[str, Declared]:
    is_rebuilt = record.maker.name in ("_restore", "_reconstructor")
    name, dtype, shape, codec, nullable = record.arguments[2] if is_rebuilt else record.arguments
    sizes = tuple(shape.items if isinstance(shape, _Record) else shape or ())
    if not isinstance(name, str) or not all(n is None or isinstance(n, int) for n in sizes):
        raise TypeError
    codec_name = None if codec is None else _class_name(codec)
    suffix = {"NdarrayCodec": "npy", "CompressedNdarrayCodec": "npz"}.get(codec_name or "")
    if codec_name == "CompressedImageCodec":
        suffix = _entry(codec.state, "_image_codec").lstrip(".").lower()
        suffix = suffix if suffix.isalnum() and len(suffix) <= 8 else None
    return name, Declared(_class_name(dtype), sizes, codec_name, suffix, bool(nullable))


def _class_name(thing: _Global | _Record) -> str:
    if isinstance(thing, _Global):
        name = thing.name
    elif thing.maker.name == "dtype":
        name = thing.arguments[0]
    else:
        name = (thing.arguments[0] if thing.maker.name == "_reconstructor" else thing.maker).name
    if not isinstance(name, str):
        raise TypeError
    return name.rpartition(".")[2]
