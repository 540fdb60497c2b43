"""Who may use the server."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from layerfeed.serving.http.address import is_loopback
from layerfeed.serving.http.errors import ApiError

HEALTH = "/health"


class Guard:
    """Middleware that checks the key, and keeps web pages away from a server on loopback.

    A page of any site can make a browser send a request to this machine, which then has that
    site's `Origin`. If the site's name is made to resolve to this machine, it has its `Host`.
    """

    def __init__(self, app: ASGIApp, *, api_key: str | None, is_local: bool) -> None:
        self._app = app
        self._api_key = api_key
        self._is_local = is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope))
        app = refusal.response() if refusal else self._app
        await app(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if self._is_local:
            hosts = [f"//{host}" for host in headers.getlist("host")]
            if not all(map(_is_of_this_machine, hosts + headers.getlist("origin"))):
                message = (
                    "The server listens on loopback, and the request's Host or Origin is of "
                    "another site. Call it as localhost, or start it with --host and --api-key."
                )
                return ApiError(403, "foreign_request", message)
        if self._api_key and path != HEALTH and not _has_key(headers, self._api_key):
            message = "The API key is wrong or missing. Send it as `Authorization: Bearer KEY`."
            return ApiError(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})
        return None


class LocalPages(CORSMiddleware):
    """Middleware that lets a browser's pages from this machine call the server."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app, allow_methods=["GET", "POST"], allow_headers=["*"])

    def is_allowed_origin(self, origin: str) -> bool:
        return _is_of_this_machine(origin)


def _is_of_this_machine(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def _has_key(headers: Headers, api_key: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    is_right = hmac.compare_digest(given.strip().encode(), api_key.encode())
    return is_right and scheme.lower() == "bearer"
