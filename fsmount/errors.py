"""Why the mount says no. `fuse/errnos.py` turns each of these into an errno."""

from fsmount.store.errors import EngineError


class UsageError(EngineError):
    """A command or option cannot be carried out as given."""


class NoSuchPathError(EngineError):
    """The name does not exist; the message says why."""


class StaleError(EngineError):
    """The name now means another file, so the kernel must look it up again."""


class ReadOnlyError(EngineError):
    """The mount is not writable."""


class ForbiddenError(EngineError):
    """This file cannot be written, or nothing can be saved under this name."""


class ProtectedError(EngineError):
    """Stored datasets, and the files that we make of them, are never removed or renamed."""


class ExistsError(EngineError):
    """The name is taken."""


class NotEmptyError(EngineError):
    """The folder still has something in it."""


class BusyError(EngineError):
    """Something is being saved there."""


class OtherStoreError(EngineError):
    """A folder cannot be renamed to there, but `mv` can copy it."""


class RefusedSaveError(EngineError):
    """What was written cannot become the array's content. Nothing has changed."""
