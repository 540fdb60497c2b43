"""Any other file system that fsspec knows."""

import asyncio
import builtins
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec
import fsspec.asyn

from layerfeed.common.errors import (
    ChangedError,
    DeniedError,
    MissingFileError,
    OptionError,
    ThrottledError,
    TransientError,
)
from layerfeed.storage.protocol import FileInfo, check_range
from layerfeed.storage.urls import redact
from layerfeed.storage.workers import Workers

T = TypeVar("T")
_STUCK_SECONDS, _CLOSE_SECONDS = 10.0, 2.0
# Each backend has its own name for what changes along with the content.
_VERSION_KEYS = (
    *("generation", "etag", "ETag", "xet_hash", "sha", "md5Hash", "CRC"),
    *("mtime", "last_modified", "LastModified", "updated", "modify", "created"),
)


def _describe(files: Any, path: str) -> tuple[dict[str, Any], str]:
    files.invalidate_cache()
    info = files.info(path)
    return info, next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


def close_file_system(files: Any) -> None:
    """Close the connections of s3fs and its like, on their own loop.

    They have no `close`, only a finalizer. Left to the garbage collector, that uses whichever loop
    runs in the collecting thread, and fails on ours.
    """

    async def finalize() -> None:
        others = asyncio.all_tasks()
        for reference in weakref.getweakrefs(files):
            call = reference.__callback__
            about = call.peek() if isinstance(call, weakref.finalize) else None
            if about and about[1] == files.close_session:
                call(reference)
        await asyncio.gather(*asyncio.all_tasks() - others, return_exceptions=True)

    if hasattr(files, "close_session"):
        with contextlib.suppress(Exception):  # The work is done, whatever becomes of this.
            fsspec.asyn.sync(files.loop, finalize, timeout=_CLOSE_SECONDS)


class _Session:
    """A file system, opened. Its calls block."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        try:
            self.files, root = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)
            self._archive = None
            if "::" in url and getattr(self.files, "fo", None) is not None:
                outer = url.rpartition("::")[2]
                scheme = fsspec.utils.get_protocol(outer)
                self._archive = fsspec.core.url_to_fs(outer, **options.get(scheme, {}))
        except (ImportError, ValueError, TypeError) as error:
            raise OptionError(
                f"Cannot open {redact(url)}: {redact(str(error))}. Check the URL and the options, "
                "install the scheme's fsspec package, or call layerfeed.storage.register_store."
            ) from None
        self.prefix = root and f"{root.removesuffix('/')}/"
        # A synchronous file system often shares one handle or connection among its calls.
        self.turn = threading.Semaphore(sys.maxsize if self.files.async_impl else 1)

    def stat(self, name: str) -> FileInfo:
        info, version = _describe(self.files, self.prefix + name)
        if info["type"] == "directory":
            raise FileNotFoundError(name)
        if self._archive:  # Its table of members was read once, and says nothing of changes.
            version += _describe(*self._archive)[1]
        return FileInfo(name, int(info["size"]), version)


class FsspecStore:
    def __init__(self, url: str, **options: Any) -> None:
        self._url, self._options = url, options
        self._label = redact(url).removesuffix("/")
        self._session: _Session | None = None
        self._workers = Workers("layerfeed-fsspec")

    async def list(self) -> builtins.list[str]:
        def find(session: _Session) -> builtins.list[str]:
            return sorted(
                p.removeprefix(session.prefix) for p in session.files.find(session.prefix)
            )

        return await self._run("", find)

    async def stat(self, name: str) -> FileInfo:
        return await self._run(name, lambda session: session.stat(name))

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        check_range(file, offset, buffer)
        if not (size := len(buffer)):
            return

        def read(session: _Session) -> bytes:
            data: bytes = session.files.cat_file(session.prefix + file.name, offset, offset + size)
            # fsspec has no conditional read, so the version is checked afterwards.
            if session.stat(file.name) != file:
                raise ChangedError.of(f"{self._label}/{file.name}")
            return data

        data = await self._run(file.name, read)
        if len(data) != size:
            raise TransientError(f"{file.name}: asked for a range of {size} bytes, got {len(data)}")
        buffer[:] = data

    async def aclose(self) -> None:
        self._workers.close()
        if self._session:
            close_file_system(self._session.files)

    async def _run(self, name: str, call: Callable[[_Session], T]) -> T:
        def in_turn() -> T:
            session = self._session
            # A call that never returns must not hold up all the later ones.
            while session is None or not session.turn.acquire(timeout=_STUCK_SECONDS):
                if self._session is session:
                    self._session = _Session(self._url, self._options)
                session = self._session
            try:
                return call(session)
            finally:
                session.turn.release()

        try:
            return await self._workers.run(in_turn, must_wait=lambda: False)
        except Exception as error:
            raise _classify(error, f"{self._label}/{name}") from None


def _classify(error: BaseException, where: str) -> BaseException:
    """Most backends pass on aiohttp's errors, or an HTTP status, and some wrap them."""
    for cause in filter(None, (error, error.__cause__)):
        codes = (getattr(cause, name, None) for name in ("status", "status_code", "code"))
        status = next((code for code in codes if isinstance(code, int)), 0)
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if status in (429, 503):
            return ThrottledError(f"{where}: HTTP {status}")
        if status == 408 or 500 <= status < 600:
            return TransientError(f"{where}: HTTP {status}")
        if kinds & {"ClientConnectionError", "ClientPayloadError", "ServiceRequestError"}:
            return TransientError(f"{where}: {type(cause).__name__}")
    if isinstance(error, FileNotFoundError):
        return MissingFileError(f"{where} does not exist.")
    if isinstance(error, PermissionError):
        return DeniedError(f"Access to {where} is denied. Pass credentials in storage_options.")
    return error
