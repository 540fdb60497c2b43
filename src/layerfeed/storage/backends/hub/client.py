"""Requests to the Hub and its CDN, for repositories and buckets alike.

huggingface_hub supplies the settings and the token. The requests go through our own client, so
that looking a file up and reading it share proxies, certificates and retries.
"""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from layerfeed.common.errors import ChangedError, StoreError, TransientError
from layerfeed.storage.network.client import HttpClient
from layerfeed.storage.network.replies import Range, Reply, version_of
from layerfeed.storage.urls import origin, redact

LOG_IN = "pass token=, set HF_TOKEN or run `hf auth login`"
_OWN_HOSTS = ("https://huggingface.co", "https://hf.co")
_HASH = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_EXPIRED = (400, 401, 403, 404, 410)  # What CDNs say to a signed URL that is too old.
_LISTING_BYTES = 64 << 20
_MOST_REDIRECTS = 8

Explain = Callable[[Reply, str], Exception]
"""It makes the error for a failed reply of the Hub, given the name of the file."""


@dataclass(frozen=True)
class Content:
    """What the Hub says a file holds. A hash is empty if it gave none.

    `digest` names the file in the Hub cache. It is a large file's SHA-256, and a small one's id
    in git.
    """

    size: int
    digest: str
    xet_hash: str


@dataclass
class Link:
    """Where the bytes of a file are served for now. `address` is the Hub's lasting name for it."""

    address: str
    where: str
    content: Content
    url: str = field(repr=False)
    etag: str | None
    """What each response must carry. It is None on the CDN, whose ETag is not the Hub's."""
    renewing: asyncio.Lock = field(default_factory=asyncio.Lock)


class HubClient:
    """Looks files up and reads them. The token goes to the Hub alone, and never to its CDN."""

    def __init__(self, endpoint: str | None, token: str | bool | None, explain: Explain) -> None:
        self.endpoint = (endpoint or constants.ENDPOINT).rstrip("/")
        self._hubs = {origin(url) for url in (self.endpoint, constants.ENDPOINT, *_OWN_HOSTS)}
        self._headers = build_hf_headers(token=token, library_name="layerfeed")
        self._explain = explain
        self._http = HttpClient()

    def is_hub(self, url: str) -> bool:
        """Whether a URL may have the token. A mirror may redirect to the Hub itself."""
        return origin(url) in self._hubs

    async def head(self, address: str) -> Reply:
        """Ask for a file's headers. A redirect to the CDN is returned, and not followed."""
        # Without Range, or the signed URL would be good for that range alone.
        return await self._request("HEAD", address)

    async def get(self, url: str) -> Reply:
        """Ask the Hub's API."""
        return await self._request("GET", url, limit=_LISTING_BYTES)

    async def resolve(self, address: str, where: str) -> Link:
        """Learn what a file holds, and where its bytes are served."""
        reply = await self.head(address)
        if not (reply.ok or reply.location):
            raise self._explain(reply, where)
        etag = version_of(reply.headers) if reply.ok else None
        digest = _hash_in(reply.headers["X-Linked-Etag"] or etag)
        xet_hash = _hash_in(reply.headers["X-Xet-Hash"])
        size = reply.headers["X-Linked-Size"]
        if reply.location and not size:
            reply = await self._request("HEAD", reply.location, to_the_end=True)
            if not reply.ok:
                raise self._refusal(reply, where)
        size = size or reply.headers.get("Content-Length", "")
        if not size.isdecimal():
            raise StoreError(f"The Hub gives no size for {where}. Check HF_ENDPOINT.")
        content = Content(int(size), digest, xet_hash)
        return Link(address, where, content, reply.location or reply.url, etag)

    async def read_into(
        self, link: Link, offset: int, buffer: memoryview, *, may_change: bool
    ) -> None:
        """Read a range, and renew the link if it has expired. A commit's files never change."""
        if not buffer:
            return
        etag = link.etag if may_change else None
        wanted = Range(link.where, offset, buffer, link.content.size, etag)
        url = link.url
        reply = await self._request("GET", url, wanted=wanted, to_the_end=True)
        if reply.status in _EXPIRED:
            async with link.renewing:
                if link.url is url:  # Or another read has renewed it meanwhile.
                    renewed = await self.resolve(link.address, link.where)
                    if may_change and renewed.content != link.content:
                        raise ChangedError.of(link.where)
                    link.url = renewed.url
            reply = await self._request("GET", link.url, wanted=wanted, to_the_end=True)
        if not reply.ok:
            raise self._refusal(reply, link.where)

    def not_a_hub(self) -> StoreError:
        return StoreError(f"{redact(self.endpoint)} does not answer as a Hub. Check HF_ENDPOINT.")

    def close(self) -> None:
        self._http.close()

    def _refusal(self, reply: Reply, where: str) -> Exception:
        """The error for a URL that the Hub has just given out."""
        if self.is_hub(reply.url):
            return self._explain(reply, where)
        if reply.status == 403:  # The Hub accepted the token, so the fault is the CDN's.
            host = origin(reply.url)[1]
            return TransientError(f"the Hub's CDN, {host}, refuses a new link with HTTP 403")
        return reply.error(where)

    async def _request(
        self,
        method: str,
        url: str,
        *,
        wanted: Range | None = None,
        limit: int = 0,
        to_the_end: bool = False,
    ) -> Reply:
        """Follow redirects among the Hub's hosts with the token, and `to_the_end` without it."""
        for _ in range(_MOST_REDIRECTS):
            if not self.is_hub(url):
                return await self._http.request(method, url, {}, wanted=wanted, limit=limit)
            reply = await self._http.request(
                method, url, self._headers, wanted=wanted, limit=limit, leave_origin=False
            )
            if reply.location is None:
                return reply
            is_answer = "X-Linked-Size" in reply.headers or not self.is_hub(reply.location)
            if method == "HEAD" and is_answer and not to_the_end:
                return reply
            url = reply.location
        raise self.not_a_hub()


def _hash_in(header: str | None) -> str:
    """The hash in a header. Anything else is dropped, since it would become part of a path."""
    text = (header or "").removeprefix("W/").strip('"')
    return text if _HASH.fullmatch(text) else ""
