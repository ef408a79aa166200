"""The one place where an error becomes an errno."""

import errno
import logging

from fsmount import errors
from fsmount.store import errors as engine_errors

log = logging.getLogger(__name__)

_EXPECTED: dict[type[BaseException], int] = {
    errors.NoSuchPathError: errno.ENOENT,
    engine_errors.ViewError: errno.ENOENT,
    errors.StaleError: errno.ESTALE,
    errors.ReadOnlyError: errno.EROFS,
    errors.ForbiddenError: errno.EACCES,
    errors.ProtectedError: errno.EPERM,
    errors.ExistsError: errno.EEXIST,
    errors.NotEmptyError: errno.ENOTEMPTY,
    errors.BusyError: errno.EBUSY,
    errors.OtherStoreError: errno.EXDEV,
}
_DENIALS = (errno.EACCES, errno.EPERM, errno.EEXIST)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def errno_for(error: BaseException, request: object, uid: int | None = None) -> int:
    """Logs the reason, which an errno cannot carry."""
    if code := _EXPECTED.get(type(error)):
        level = logging.INFO if code in _DENIALS else logging.DEBUG
        log.log(level, "%s: %s", request, error, extra={"uid": uid, "is_denial": code in _DENIALS})
        return code
    is_understood = isinstance(error, engine_errors.EngineError | OSError)
    log.error(
        "%s: %s", request, error, exc_info=None if is_understood else error, extra={"uid": uid}
    )
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.errno in _DISK_FULL:
            return cause.errno
        cause = cause.__cause__
    return errno.EIO
