"""The exceptions of the Python interface, and which of the engine's each stands for."""

import contextlib
from collections.abc import Iterator

from fsmount import errors as mount
from fsmount.store import errors as engine
from fsmount.store.location import public_url, redact


class Error(Exception):
    """Every failure that fsmount can explain. The message names the object and the cause."""


class UsageError(Error, ValueError):
    """An option, view, argument or value cannot be used as given."""


class NotFoundError(Error, FileNotFoundError):
    """There is no such dataset."""


class StoreError(Error, OSError):
    """The store failed, stalled or refused access."""


class DataError(Error):
    """Metadata or a chunk cannot be decoded, or a computed array's function failed."""


class ReadOnlyError(Error):
    """The object was not opened with `writable=True`, or cannot be written at all."""


class ConflictError(Error):
    """The destination exists, or someone else changed what was about to be replaced."""


class PendingCommitError(Error):
    """The write is safe in the journal, and is finished once the store takes it."""


_PUBLIC: dict[type[Exception], type[Error]] = {
    engine.ConflictError: ConflictError,
    engine.CorruptDataError: DataError,
    engine.HistoryError: DataError,
    engine.InexactValueError: UsageError,
    engine.MetadataError: DataError,
    engine.NoSuchCommitError: UsageError,
    engine.NotWritableError: ReadOnlyError,
    engine.PendingCommitError: PendingCommitError,
    engine.StoreError: StoreError,
    engine.VanishedError: StoreError,
    engine.ViewError: UsageError,
    mount.ExistsError: ConflictError,
    mount.ForbiddenError: ReadOnlyError,
    mount.NoSuchPathError: NotFoundError,
    mount.ReadOnlyError: ReadOnlyError,
    mount.RefusedSaveError: UsageError,
    mount.UsageError: UsageError,
}


@contextlib.contextmanager
def public_errors(source: str = "") -> Iterator[None]:
    """Raise the engine's errors as public ones, naming `source` unless they already do."""
    try:
        yield
    except Error:
        raise
    except OSError as error:  # such as a full state_dir
        raise StoreError(f"{public_url(source)}: {error}") from None
    except engine.EngineError as error:
        kind = next((_PUBLIC[base] for base in type(error).__mro__ if base in _PUBLIC), Error)
        source, message = public_url(source), redact(str(error))
        raise kind(message if source in message else f"{source}: {message}") from error.__cause__
