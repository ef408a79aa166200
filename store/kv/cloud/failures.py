"""From obstore's errors, which often differ only in their text, to ours."""

import re

from obstore import exceptions

from fsmount.store import errors
from fsmount.store.errors import StoreError
from fsmount.store.location import redact


class BareRedirectError(StoreError):
    """S3's answer for a bucket that is in another region."""


class RangesUnsupportedError(StoreError):
    pass


class UnimplementedError(errors.PermanentError):
    """The server did not understand the request."""


_ERROR_KINDS: dict[type[Exception], type[StoreError]] = {
    exceptions.PermissionDeniedError: errors.AccessDeniedError,
    exceptions.UnauthenticatedError: errors.AccessDeniedError,
    exceptions.PreconditionError: errors.ConflictError,
    exceptions.AlreadyExistsError: errors.ConflictError,
    exceptions.NotSupportedError: RangesUnsupportedError,
}


def failure_of(error: Exception, where: str) -> StoreError:
    if re.search(r"kind: Timeout|TimedOut", str(error)):
        return errors.StalledError(f"{where}: the server stopped answering")
    kind = _ERROR_KINDS.get(type(error), StoreError)
    if re.search(r"status code: (400|501)", str(error)):
        kind = UnimplementedError
    elif re.search(r"status code: (405|413|507)", str(error)):
        kind = errors.PermanentError
    elif "redirect without LOCATION" in str(error):
        kind = BareRedirectError
    return kind(f"{where}: {_cause(error)}")


def _cause(error: Exception) -> str:
    """The useful part of obstore's many-line message, without secrets."""
    summary, _, details = str(error).partition("\n\nDebug source:")
    if "Error performing token request" in summary:
        return "no credentials were found or accepted; for a public bucket add -o anon"
    if "Content-Length Header missing" in summary:
        return "the server does not say how long its answers are (no Content-Length)"
    if "RangeNotSupported" in details or "NotPartial" in details:
        return "the server ignores ranges, and this is too large to fetch whole for each"
    if "UnexpectedRange" in details:
        return "the server sent other bytes than the range that was asked for"
    if status := re.search(r"status code: (\d{3}[\w ]*)", summary):
        code = re.search(r"<Code>(\w+)</Code>", summary)
        return f"the server answered {status[1].strip()}" + (f" ({code[1]})" if code else "")
    if reason := re.search(r'message: "([^"]+)"|error: "([^"]+)"', details):
        return redact(reason[1] or reason[2])
    return redact(" ".join(summary.split()))
