"""What an HTTP response says: its error, its version, and whether it holds the wanted range."""

import contextlib
import http.client
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.message import Message
from email.utils import parsedate_to_datetime
from urllib.parse import urljoin

from layerfeed.common.errors import (
    ChangedError,
    DeniedError,
    MissingFileError,
    StoreError,
    ThrottledError,
    TransientError,
)

_REDIRECTS = (301, 302, 303, 307, 308)


@dataclass(frozen=True)
class Reply:
    """A response. The bytes of a wanted range go to its buffer, and not into `body`."""

    url: str
    status: int
    headers: Message
    body: bytes

    @property
    def ok(self) -> bool:
        return self.status in (200, 206)

    @property
    def location(self) -> str | None:
        """Where a redirect points."""
        if self.status in _REDIRECTS and (target := self.headers["Location"]):
            return urljoin(self.url, target)
        return None

    def error(self, where: str) -> Exception:
        """The error for a failed reply. Its body is left out, since servers echo signatures."""
        said = f"{where}: HTTP {self.status} {http.client.responses.get(self.status, '')}".strip()
        if self.status in (429, 503):
            return ThrottledError(said, retry_after=retry_after(self.headers))
        if self.status == 408 or (self.status >= 500 and self.status != 501):
            return TransientError(said)
        if self.status in (404, 410):
            return MissingFileError(f"{where} does not exist.")
        if self.status in (401, 403):
            return DeniedError(f"{said}. Access is denied: check the credentials.")
        if self.status == 407:
            return StoreError(f"{said}. Put the proxy's user and password in its URL.")
        if self.status in (412, 416):
            return ChangedError.of(where)
        return StoreError(f"{said}. Check the address.")


def retry_after(headers: Message | Mapping[str, str]) -> float | None:
    """The seconds that a throttling server asks for."""
    for policy in (headers.get("ratelimit") or "").split(","):
        is_used_up = re.search(r"\br=0\b", policy)
        reset = re.search(r"\bt=(\d+)", policy)
        if is_used_up and reset:
            return float(reset[1])
    value = (headers.get("retry-after") or "").strip()
    if re.fullmatch(r"\d+(\.\d*)?", value, re.ASCII):
        return float(value)
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None


def version_of(headers: Message | Mapping[str, str]) -> str:
    """The version of the file in a response. It is empty if the server gives none."""
    etag = (headers.get("etag") or "").removeprefix("W/").strip('"')
    return etag or headers.get("last-modified") or ""


@dataclass(frozen=True)
class Range:
    """Bytes wanted from a file, and what the response must say of that file to be believed."""

    where: str
    offset: int
    buffer: memoryview
    file_size: int
    version: str | None

    @property
    def header(self) -> str:
        return f"bytes={self.offset}-{self.offset + len(self.buffer) - 1}"

    def check(self, status: int, headers: Message | Mapping[str, str]) -> None:
        """Raise unless the response starts at this range of this version of the file."""
        if self.version is not None and version_of(headers) not in ("", self.version):
            raise ChangedError.of(self.where)
        if status == 200:
            if self.offset:
                raise StoreError(
                    f"The server of {self.where} ignores Range requests, which streaming needs. "
                    "Use one that honours them (nginx, Caddy, any object store), or a local copy."
                )
            if headers.get("content-length") not in (None, str(self.file_size)):
                raise ChangedError.of(self.where)
            return
        said = headers.get("content-range") or ""
        match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", said.strip())
        if match and match[3] not in ("*", str(self.file_size)):
            raise ChangedError.of(self.where)
        if not match or int(match[1]) != self.offset:
            raise TransientError(f"{self.where}: asked for the range {self.header}, got {said!r}")
        length = int(match[2]) + 1 - self.offset
        if headers.get("content-length") not in (None, str(length)):
            raise TransientError(f"{self.where}: the body's length is not that of its range")
