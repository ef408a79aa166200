"""Of a damaged file, tifffile mostly logs a complaint and gives what it can find."""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator

import tifffile

from fsmount.store.errors import EngineError

_complaints: contextvars.ContextVar[list[str]] = contextvars.ContextVar("tiff complaints")


@contextlib.contextmanager
def heeded(refusal: Callable[[str], Exception]) -> Iterator[None]:
    """Raises the `refusal` of the first complaint, or of whatever tifffile raises."""
    complaints: list[str] = []
    outer = _complaints.set(complaints)
    try:
        yield
    except (EngineError, OSError):
        if not complaints:
            raise
    except Exception as error:
        complaints.append(str(error) or type(error).__name__)
    finally:
        _complaints.reset(outer)
    if complaints:
        raise refusal(complaints[0])


def _catch_complaint(record: logging.LogRecord) -> bool:
    complaints = _complaints.get(None)
    if complaints is not None and record.levelno >= logging.ERROR:
        complaints.append(record.getMessage().rpartition("> ")[2])
    return complaints is None


tifffile.logger().addFilter(_catch_complaint)
