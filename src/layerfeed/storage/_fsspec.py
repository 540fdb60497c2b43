"""Any other file system that fsspec knows."""

import builtins
import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec

from layerfeed._errors import (
    ChangedError,
    DeniedError,
    MissingFileError,
    OptionError,
    TransientError,
)
from layerfeed.storage._protocol import FileInfo, check_range
from layerfeed.storage._urls import redact
from layerfeed.storage._workers import Workers

T = TypeVar("T")
# Each backend has its own name for what changes along with the content.
_VERSION_KEYS = (
    *("generation", "etag", "ETag", "xet_hash", "sha", "md5Hash", "CRC"),
    *("mtime", "last_modified", "LastModified", "updated", "modify", "created"),
)


class FsspecStore:
    def __init__(self, url: str, **options: Any) -> None:
        self._url = redact(url).removesuffix("/")
        try:
            self._fs, root = fsspec.core.url_to_fs(url, **options)
        except (ImportError, ValueError, TypeError) as error:
            raise OptionError(
                f"Cannot open {self._url}: {redact(str(error))}. Check the URL and the options, "
                "install the scheme's fsspec package, or call layerfeed.storage.register_store."
            ) from None
        self._prefix = root and f"{root.removesuffix('/')}/"
        # A synchronous file system often shares one handle or connection among its calls.
        self._turn = contextlib.nullcontext() if self._fs.async_impl else threading.Lock()
        self._workers = Workers("layerfeed-fsspec")

    async def list(self) -> builtins.list[str]:
        paths = await self._run("", lambda: self._fs.find(self._prefix))
        return sorted(path.removeprefix(self._prefix) for path in paths)

    async def stat(self, name: str) -> FileInfo:
        return await self._run(name, lambda: self._stat(name))

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        check_range(file, offset, buffer)
        if not buffer:
            return
        size = len(buffer)

        def read() -> bytes:
            data: bytes = self._fs.cat_file(self._prefix + file.name, offset, offset + size)
            # fsspec has no conditional read, so the version is checked afterwards.
            if self._stat(file.name) != file:
                raise ChangedError.of(f"{self._url}/{file.name}")
            return data

        data = await self._run(file.name, read)
        if len(data) != size:
            raise TransientError(f"{file.name}: asked for a range of {size} bytes, got {len(data)}")
        buffer[:] = data

    async def aclose(self) -> None:
        self._workers.close()

    def _stat(self, name: str) -> FileInfo:
        self._fs.invalidate_cache()
        info = self._fs.info(self._prefix + name)
        if info["type"] == "directory":
            raise FileNotFoundError(name)
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
        return FileInfo(name, int(info["size"]), version)

    async def _run(self, name: str, call: Callable[[], T]) -> T:
        def in_turn() -> T:
            with self._turn:
                return call()

        try:
            return await self._workers.run(in_turn, must_wait=lambda: False)
        except FileNotFoundError:
            raise MissingFileError(f"{self._url}/{name} does not exist.") from None
        except PermissionError:
            raise DeniedError(
                f"Access to {self._url}/{name} is denied. Pass credentials in storage_options."
            ) from None
