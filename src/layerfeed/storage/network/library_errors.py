"""Telling from another library's error whether a store's fault will pass."""

import re

from layerfeed.common.errors import (
    ChangedError,
    DeniedError,
    LayerfeedError,
    ThrottledError,
    TransientError,
)
from layerfeed.storage.network.replies import retry_after
from layerfeed.storage.urls import redact

# By name, because aiohttp, botocore and the SDKs of Azure and Google need not be installed.
NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError"),
    *("ServiceRequestError", "ServiceResponseError", "TransportError"),
    *("HTTPClientError", "ResponseParserError"),
}
_DENIALS = {"PermissionError", "ClientAuthenticationError"}
_QUERY = re.compile(r"\?\S*=\S*")  # urllib3 quotes a URL from its path on, with any signature.


def classify(error: Exception) -> Exception:
    """Turn a library's error into ours if its kind is known. Others stay as they are.

    Most libraries pass on an error of their HTTP client, or a status, and some wrap it.
    """
    if isinstance(error, LayerfeedError):
        return error
    first_line = str(error).strip().partition("\n")[0]
    reason = _QUERY.sub("", redact(first_line)) or type(error).__name__
    is_denied = reason.startswith("Forbidden")  # gcsfs keeps no status in it.
    for cause in filter(None, (error, error.__cause__)):
        status = _status_of(cause)
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if status in (429, 503):
            headers = getattr(getattr(cause, "response", None), "headers", {})
            return ThrottledError(f"HTTP {status}", retry_after=retry_after(headers))
        if status == 408 or 500 <= status < 600:
            return TransientError(f"HTTP {status}")
        if status == 416:
            return ChangedError("A file became shorter while it was read. Run the same command.")
        if status in (401, 403) or kinds & _DENIALS:
            return DeniedError(reason)
        if kinds & NETWORK_ERRORS:
            return TransientError(reason)
    return DeniedError(reason) if is_denied else error


def _status_of(error: BaseException) -> int:
    """The HTTP status that an error holds, under any library's name for it, or 0."""
    if in_text := re.search(r"HTTP status \w+ error \((\d{3})", str(error)):  # hf_xet's
        return int(in_text[1])
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    holders = (error, response)
    names = ("status", "status_code")
    found = [getattr(holder, name, None) for holder in holders for name in names]
    codes = found if any(found) else [getattr(error, "code", None)]
    return next((code for code in codes if isinstance(code, int)), 0)
