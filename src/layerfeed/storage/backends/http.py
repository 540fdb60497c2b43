"""A folder on any web server that honours Range requests."""

import builtins
from typing import Any
from urllib.parse import quote, urlsplit

from layerfeed.common.errors import DeniedOrMissingError, OptionError, StoreError
from layerfeed.storage.network.client import HttpClient
from layerfeed.storage.network.connections import basic_auth
from layerfeed.storage.network.replies import Range, version_of
from layerfeed.storage.protocol import FileInfo, check_range
from layerfeed.storage.urls import redact


class HttpStore:
    """Reads files by Range requests, and checks the range and the version of every response.

    fsspec's own HTTP file system checks neither.
    """

    def __init__(self, url: str, **options: Any) -> None:
        options = {**options.pop("client_kwargs", {}), **options}
        self._headers = dict(options.pop("headers", {}))
        verify = options.pop("ssl", True) is not False
        options.pop("trust_env", None)  # Proxy settings are always honoured.
        if options:
            raise OptionError(
                f"An http(s) source does not take the storage_options {sorted(options)}. "
                'It takes "headers", and "ssl": False.'
            )
        self._url = urlsplit(url)
        if self._url.username:
            self._headers.setdefault("Authorization", basic_auth(self._url))
        self._client = HttpClient(verify)

    async def list(self) -> builtins.list[str]:
        raise NotImplementedError("HTTP has no listing")

    async def stat(self, name: str) -> FileInfo:
        url = self._locate(name)
        # Not HEAD: a URL that is signed for GET refuses it.
        reply = await self._client.request("GET", url, self._headers | {"Range": "bytes=0-0"})
        if reply.status == 416:
            return FileInfo(name, 0, version_of(reply.headers))
        if reply.status == 403:
            raise DeniedOrMissingError(reply.error(redact(url)))
        if not reply.ok:
            raise reply.error(redact(url))
        size_header = "Content-Range" if reply.status == 206 else "Content-Length"
        size = reply.headers.get(size_header, "").rpartition("/")[2].strip()
        if not size.isdecimal():
            raise StoreError(
                f"The server does not give the size of {redact(url)}. "
                "Use one that honours Range requests."
            )
        return FileInfo(name, int(size), version_of(reply.headers))

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        check_range(file, offset, buffer)
        if buffer:
            url = self._locate(file.name)
            wanted = Range(redact(url), offset, buffer, file.size, file.version)
            reply = await self._client.request("GET", url, self._headers, wanted=wanted)
            if not reply.ok:
                raise reply.error(wanted.where)

    async def aclose(self) -> None:
        self._client.close()

    def _locate(self, name: str) -> str:
        """A file's URL, with the query string of the folder's."""
        folder = quote(self._url.path.rstrip("/"), safe="/%:@!$&'()*+,;=")
        return self._url._replace(path=f"{folder}/{quote(name)}", fragment="").geturl()
