"""Errors as clients see them."""

import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from layerfeed.batch.engines.oversize import TooLargeError
from layerfeed.batch.openai.errors import describe, error_body
from layerfeed.common.errors import OptionError, StoreError
from layerfeed.serving.http.encoding import json_response
from layerfeed.serving.service import UnavailableError
from layerfeed.storage.urls import redact

log = logging.getLogger("layerfeed")
RETRY_SOON = {"Retry-After": "1"}


class ApiError(Exception):
    """The answer to a request that has failed."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self._code = code
        self._headers = headers

    def body(self) -> dict[str, Any]:
        return error_body(self.status, {"code": self._code, "message": str(self)})

    def response(self) -> Response:
        return json_response(self.body(), self.status, self._headers)


def unavailable(message: str) -> ApiError:
    return ApiError(503, "unavailable", redact(message), RETRY_SOON)


def api_error(error: Exception) -> ApiError:
    """What a client is told of an exception. One that is not the client's fault is logged too."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, OptionError):
        return ApiError(*describe(error))
    if isinstance(error, TooLargeError):  # Clients send a request again after any 5xx.
        return ApiError(400, "too_large_for_memory", str(error))

    if isinstance(error, UnavailableError | StoreError):
        told = unavailable(str(error))
    else:
        status, code, message = describe(error)
        told = ApiError(status, code, redact(message))
    traceback = error if log.isEnabledFor(logging.INFO) else None
    log.warning("A request failed with %d. %s", told.status, told, exc_info=traceback)
    return told
