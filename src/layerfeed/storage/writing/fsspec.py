"""Writing to any file system that fsspec knows."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import fsspec

from layerfeed.storage.backends.fsspec import close_file_system
from layerfeed.storage.protocol import FileInfo
from layerfeed.storage.writing.target import BLOCK_BYTES, Block, RemoteTarget, sizes_under

_VERSION_KEYS = ("generation", "etag", "ETag", "mtime", "created")


class FsspecTarget(RemoteTarget):
    """Every call is tried again, but for the upload of a file of several blocks.

    fsspec has no way to take that up again, so the common services have targets of their own.
    """

    def __init__(self, url: str, label: str, options: Mapping[str, Any]) -> None:
        super().__init__(label)
        self._url = url
        self._options = options
        self._files, root = self._open()
        self._root = root.rstrip("/")

    def list(self, folder: str) -> dict[str, int]:
        prefix = self._path(folder) + "/"
        return sizes_under(prefix, self._call("the listing", "find", prefix, detail=True))

    def stat(self, name: str) -> FileInfo:
        about = self._call(name or "the listing", "info", self._path(name))
        if about["type"] != "file":
            raise IsADirectoryError(name)
        version = next((str(about[key]) for key in _VERSION_KEYS if about.get(key)), "")
        return FileInfo(name, int(about["size"]), version)

    def read(self, name: str, start: int, end: int) -> bytes:
        path = self._path(name)
        return bytes(self._call(name, "cat_file", path, start=start, end=end, size=end - start))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self._call(name, "rm_file", self._path(name))

    def close(self) -> None:
        super().close()
        close_file_system(self._files)

    def _put(self, name: str, data: bytes) -> None:
        self._make_parent(name)
        self._call(name, "pipe_file", self._path(name), data, size=len(data))

    def _upload(self, name: str, blocks: Iterator[Block]) -> None:
        self._make_parent(name)
        file = self._files.open(self._path(name), "wb", block_size=BLOCK_BYTES)
        try:
            for block in blocks:
                file.write(block.data)
        except BaseException:
            with contextlib.suppress(Exception):  # Closing would publish a cut file.
                file.discard()
                file.closed = True
            raise
        file.close()

    def _make_parent(self, name: str) -> None:
        if not self._files.async_impl:  # Object stores have no folders, and would make a bucket.
            self._call(name, "makedirs", self._path(name).rpartition("/")[0], exist_ok=True)

    def _call(self, what: str, method: str, *arguments: Any, size: int = 0, **named: Any) -> Any:
        """Call a method of the file system, which must not answer from its cache of listings."""
        self._files.invalidate_cache()
        if self._files.async_impl:
            coroutine = getattr(self._files, f"_{method}")
            return self._calls.run(what, lambda: coroutine(*arguments, **named), size)
        tries = 0

        def call() -> Any:
            nonlocal tries
            tries += 1
            if tries > 1:  # Its one connection is broken, or an earlier try is stuck on it.
                self._files, _ = self._open()
            return getattr(self._files, method)(*arguments, **named)

        return self._calls.call(what, call, size)

    def _open(self) -> tuple[Any, str]:
        files, root = fsspec.core.url_to_fs(self._url, skip_instance_cache=True, **self._options)
        return files, root

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root
