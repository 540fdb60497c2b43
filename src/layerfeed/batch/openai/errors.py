"""An exception as OpenAI's `error` object."""

from typing import Any

from layerfeed.common.errors import OptionError


def describe(error: Exception) -> tuple[int, str, str]:
    """The status, code and message for a bad request, or for one on which the model failed."""
    if isinstance(error, OptionError):
        return 400, "invalid_request", str(error)
    return 500, "model_error", f"The model failed: {type(error).__name__}: {error}"


def error_body(status: int, about: dict[str, Any]) -> dict[str, Any]:
    """The body of a response that failed. `about` has at least its code and message."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": about | {"type": kind, "param": None}}
