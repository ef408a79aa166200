"""Of a damaged file, tifffile mostly logs a complaint and gives what it can find."""

import contextlib
import contextvars
import logging
import re
from collections.abc import Callable, Iterator

import tifffile

from fsmount.store.errors import EngineError

_listener: contextvars.ContextVar[Callable[[str], None]] = contextvars.ContextVar("tiff listener")
_SENSELESS_TAG = re.compile(r"TiffTag (\d+) @\d+> invalid (data type \d+|value offset [0-7])\b")
_FIRST_EXTRA = 700
_NEEDED_EXTRAS = {32997, 32998, 33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113, 50674}
"""Depth, the place on the map, what GDAL says of the bands, and LERC's parameters."""


@contextlib.contextmanager
def heeded(refusal: Callable[[str], Exception], *, is_finished: bool = False) -> Iterator[None]:
    """Raises the `refusal` of the first complaint, or of whatever tifffile raises.

    In a file that `is_finished`, a private tag that makes no sense is no sign of more to come.
    """
    complaints: list[str] = []

    def hear(message: str) -> None:
        if not (is_finished and _is_about_an_extra(message)):
            complaints.append(message.rpartition("> ")[2].removesuffix("')"))

    outer = _listener.set(hear)
    try:
        yield
    except (EngineError, OSError):
        if not complaints:
            raise
    except Exception as error:
        if is_finished and isinstance(error, MemoryError):
            raise
        complaints.append(str(error) or type(error).__name__)
    finally:
        _listener.reset(outer)
    if complaints:
        raise refusal(complaints[0])


def _is_about_an_extra(message: str) -> bool:
    code = int(found[1]) if (found := _SENSELESS_TAG.search(message)) else 0
    return code >= _FIRST_EXTRA and code not in _NEEDED_EXTRAS


def _catch_complaint(record: logging.LogRecord) -> bool:
    if (hear := _listener.get(None)) and record.levelno >= logging.ERROR:
        hear(record.getMessage())
    return hear is None


tifffile.logger().addFilter(_catch_complaint)
