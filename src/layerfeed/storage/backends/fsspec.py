"""Any other file system that fsspec knows."""

import asyncio
import builtins
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

import fsspec
import fsspec.asyn

from layerfeed.common.errors import (
    ChangedError,
    DeniedError,
    MissingFileError,
    OptionError,
    TransientError,
)
from layerfeed.storage.heartbeat import report_progress
from layerfeed.storage.network.library_errors import classify
from layerfeed.storage.protocol import FileInfo, check_range
from layerfeed.storage.urls import redact
from layerfeed.storage.workers import Workers

T = TypeVar("T")
_STUCK_SECONDS = 10.0
_CLOSE_SECONDS = 2.0
_PIECE_SECONDS = 6.0
_SMALLEST_PIECE = 1 << 18
# Each backend has its own name for what changes along with the content.
_VERSION_KEYS = (
    *("generation", "etag", "ETag", "xet_hash", "sha", "md5Hash", "CRC"),
    *("mtime", "last_modified", "LastModified", "updated", "modify", "created"),
)


def _describe(files: fsspec.AbstractFileSystem, path: str) -> tuple[dict[str, Any], str]:
    """What the file system says of a file now, and its version, which may be empty."""
    files.invalidate_cache()
    info = files.info(path)
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return info, version


def close_file_system(files: fsspec.AbstractFileSystem) -> None:
    """Close the connections of s3fs and its like, on their own loop.

    They have no `close`, only a finalizer. Left to the garbage collector, that uses whichever loop
    runs in the collecting thread, and fails on ours.
    """

    async def finalize() -> None:
        others = asyncio.all_tasks()
        for reference in weakref.getweakrefs(files):
            finalizer = reference.__callback__
            if isinstance(finalizer, weakref.finalize) and (pending := finalizer.peek()):
                _, function, _, _ = pending
                if function == files.close_session:
                    finalizer()
        await asyncio.gather(*asyncio.all_tasks() - others, return_exceptions=True)

    if hasattr(files, "close_session"):
        with contextlib.suppress(Exception):  # The work is done, whatever becomes of this.
            fsspec.asyn.sync(files.loop, finalize, timeout=_CLOSE_SECONDS)
    elif hasattr(files, "service_client"):  # adlfs closes only when the program ends.
        with contextlib.suppress(Exception):
            fsspec.asyn.sync(files.loop, files.service_client.close, timeout=_CLOSE_SECONDS)


class Session:
    """A file system, opened. Its calls block."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        try:
            self.files, root = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)
            self._archive = None
            self.is_archive = getattr(self.files, "fo", None) is not None  # zip's and tar's name.
            if "::" in url and self.is_archive:
                outer = url.rpartition("::")[2]
                scheme = fsspec.utils.get_protocol(outer)
                self._archive = fsspec.core.url_to_fs(outer, **options.get(scheme, {}))
        except (ImportError, ValueError, TypeError) as error:
            raise OptionError(
                f"Cannot open {redact(url)}: {redact(str(error))}. Check the URL and the options, "
                "install the scheme's fsspec package, or call layerfeed.storage.register_store."
            ) from None
        self.prefix = f"{root.removesuffix('/')}/" if root else ""
        # A synchronous file system often shares one handle or connection among its calls.
        self.slots = threading.Semaphore(sys.maxsize if self.files.async_impl else 1)

    def stat(self, name: str) -> FileInfo:
        info, version = _describe(self.files, self.prefix + name)
        if info["type"] == "directory":
            raise FileNotFoundError(name)
        if self._archive:  # Its table of members was read once, and says nothing of changes.
            _, archive_version = _describe(*self._archive)
            version += archive_version
        return FileInfo(name, int(info["size"]), version)


class FsspecStore:
    """Reads through fsspec in worker threads. Each read costs a copy and a second request."""

    def __init__(self, url: str, **options: Any) -> None:
        self._url = url
        self._options = options
        self._label = redact(url).removesuffix("/")
        self._session: Session | None = None
        self._piece_bytes = _SMALLEST_PIECE
        self._workers = Workers("layerfeed-fsspec")

    async def list(self) -> builtins.list[str]:
        def find(session: Session) -> builtins.list[str]:
            paths = session.files.find(session.prefix)
            return sorted(path.removeprefix(session.prefix) for path in paths)

        return await self._run("", find)

    async def list_folder(self, folder: str) -> builtins.list[str]:
        def find(session: Session) -> builtins.list[str]:
            try:
                entries = session.files.ls(session.prefix + folder, detail=True)
            except FileNotFoundError:
                return []
            paths = (entry["name"] for entry in entries if entry["type"] != "directory")
            return sorted(path.removeprefix(session.prefix) for path in paths)

        return await self._run(folder, find)

    async def stat(self, name: str) -> FileInfo:
        return await self._run(name, lambda session: session.stat(name))

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        check_range(file, offset, buffer)
        filled = 0
        while filled < len(buffer):
            piece = buffer[filled : filled + self._piece_bytes]
            began = monotonic()
            await self._read_piece(file, offset + filled, piece)
            filled += len(piece)
            report_progress(filled)
            self._fit_pieces(len(piece), monotonic() - began)

    async def aclose(self) -> None:
        self._workers.close()
        if self._session:
            close_file_system(self._session.files)

    async def _read_piece(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        size = len(buffer)

        def read(session: Session) -> bytes:
            data: bytes = session.files.cat_file(session.prefix + file.name, offset, offset + size)
            # fsspec has no conditional read, so the version is checked afterwards.
            if session.stat(file.name) != file:
                raise ChangedError.of(f"{self._label}/{file.name}")
            return data

        data = await self._run(file.name, read)
        if len(data) != size:
            raise TransientError(f"{file.name}: asked for a range of {size} bytes, got {len(data)}")
        buffer[:] = data

    def _fit_pieces(self, size: int, seconds: float) -> None:
        """fsspec reports no progress, so a piece must end well before a silent read times out."""
        if self._session and self._session.is_archive:  # It may start afresh for every piece.
            self._piece_bytes = sys.maxsize
        elif seconds > _PIECE_SECONDS:
            self._piece_bytes = max(_SMALLEST_PIECE, size // 2)
        elif seconds < _PIECE_SECONDS / 4:
            self._piece_bytes = max(self._piece_bytes, 4 * size)

    async def _run(self, name: str, call: Callable[[Session], T]) -> T:
        """Make a blocking call in a worker. The first one opens the file system."""

        def run_in_session() -> T:
            session = self._session
            # A call that never returns must not hold up all the later ones.
            while session is None or not session.slots.acquire(timeout=_STUCK_SECONDS):
                if self._session is session:
                    self._session = Session(self._url, self._options)
                session = self._session
            try:
                return call(session)
            finally:
                session.slots.release()

        try:
            return await self._workers.run_detached(run_in_session)
        except Exception as error:
            raise _explain(error, f"{self._label}/{name}") from None


def _explain(error: Exception, where: str) -> Exception:
    """Turn a backend's error into ours, so that the retry layer knows whether it will pass."""
    fault = classify(error)
    if isinstance(fault, TransientError):
        return type(fault)(f"{where}: {fault}", retry_after=fault.retry_after)
    if isinstance(error, FileNotFoundError):
        return MissingFileError(f"{where} does not exist.")
    if isinstance(fault, ChangedError):
        return ChangedError.of(where)
    if isinstance(fault, DeniedError):
        return DeniedError(f"Access to {where} is denied. Pass credentials in storage_options.")
    return error
