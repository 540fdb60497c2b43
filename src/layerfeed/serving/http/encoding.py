"""JSON on the wire: the body of a request, that of a response, and a server-sent event."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from layerfeed.common.errors import OptionError

KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"data: [DONE]\n\n"


def fields_of(body: bytes | bytearray) -> dict[str, Any]:
    """The fields of a request that are not null."""
    try:
        fields = json.loads(body)
    except (RecursionError, ValueError) as error:
        raise OptionError(f"The body is not valid JSON ({error}). Correct it.") from None
    if not isinstance(fields, dict):
        raise OptionError("The body must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Starlette's own would fail on half of a surrogate pair, which a request may have us quote."""
    return Response(json.dumps(body), status, headers, "application/json")


def event(data: object) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()
