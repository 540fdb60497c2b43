"""Writing to Azure Blob Storage. adlfs finds the credentials, and the SDK makes the requests."""

import contextlib
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import fsspec
from azure.core.exceptions import ResourceNotFoundError

from layerfeed.storage.backends.fsspec import close_file_system
from layerfeed.storage.heartbeat import report_progress
from layerfeed.storage.protocol import FileInfo
from layerfeed.storage.writing.target import Block, Body, RemoteTarget

T = TypeVar("T")
_ONCE = {"retry_total": 0}  # The SDK would wait 15 s before each retry of its own.


class AzureTarget(RemoteTarget):
    """Blocks are staged, and stay unseen until their list is committed. Both are safe to repeat."""

    def __init__(self, url: str, label: str, options: Mapping[str, Any]) -> None:
        super().__init__(label)
        self._files, root = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)
        container, _, folder = root.strip("/").partition("/")
        self._container = self._files.service_client.get_container_client(container)
        self._prefix = f"{folder}/" if folder else ""

    def list(self, folder: str) -> dict[str, int]:
        prefix = self._prefix + (f"{folder}/" if folder else "")

        async def find() -> dict[str, int]:
            sizes: dict[str, int] = {}
            async for blob in self._container.list_blobs(prefix, include=["metadata"], **_ONCE):
                report_progress(len(sizes))
                if not _is_folder(blob):
                    sizes[blob.name.removeprefix(prefix)] = blob.size
            return sizes

        return self._run("the listing", find)

    def stat(self, name: str) -> FileInfo:
        if not self._prefix + name:
            raise IsADirectoryError(name)
        try:
            about = self._run(name, partial(self._blob(name).get_blob_properties, **_ONCE))
        except FileNotFoundError:
            if self.list(name):
                raise IsADirectoryError(name) from None
            raise
        if _is_folder(about):
            raise IsADirectoryError(name)
        return FileInfo(name, about.size, about.etag)

    def read(self, name: str, start: int, end: int) -> bytes:
        async def download() -> bytes:
            stream = await self._blob(name).download_blob(start, end - start, **_ONCE)
            return bytes(await stream.readall())

        return self._run(name, download, end - start)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self._run(name, partial(self._blob(name).delete_blob, **_ONCE))

    def close(self) -> None:
        super().close()
        close_file_system(self._files)

    def _put(self, name: str, data: bytes) -> None:
        upload = partial(self._blob(name).upload_blob, data, overwrite=True, **_ONCE)
        self._run(name, upload, len(data))

    def _upload(self, name: str, blocks: Iterator[Block]) -> None:
        blob = self._blob(name)

        async def stage(block_id: str, data: bytes) -> None:
            await blob.stage_block(block_id, Body(data), length=len(data), **_ONCE)

        ids = []
        for block in blocks:
            ids.append(uuid.uuid4().hex)  # Two workers may stage blocks for one blob at once.
            self._run(name, partial(stage, ids[-1], block.data))
        self._run(name, partial(blob.commit_block_list, ids, **_ONCE))

    def _run(self, name: str, start: Callable[[], Awaitable[T]], size: int = 0) -> T:
        try:
            return self._calls.run(name, start, size)
        except ResourceNotFoundError:
            raise FileNotFoundError(name) from None

    def _blob(self, name: str) -> Any:
        return self._container.get_blob_client((self._prefix + name).rstrip("/"))


def _is_folder(blob: Any) -> bool:
    """Data Lake accounts and adlfs each mark a folder with an empty blob."""
    marks = {key.lower(): value.lower() for key, value in (blob.metadata or {}).items()}
    return "true" in (marks.get("hdi_isfolder"), marks.get("is_directory"))
