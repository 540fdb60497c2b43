"""Writing to a bucket on the Hugging Face Hub."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import HfApi, get_session
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    are_progress_bars_disabled,
    build_hf_headers,
    disable_progress_bars,
    enable_progress_bars,
    hf_raise_for_status,
)

from layerfeed.common.errors import OptionError, TransientError
from layerfeed.storage.protocol import FileInfo
from layerfeed.storage.writing.target import Block, RemoteTarget

_REMOVALS_PER_CALL = 1000


class HubTarget(RemoteTarget):
    """huggingface_hub uploads only whole files, so a large one passes through the disk."""

    def __init__(self, url: str, label: str, options: Mapping[str, Any]) -> None:
        super().__init__(label)
        steps = url.removeprefix("hf://buckets/").strip("/").split("/")
        if len(steps) < 2:
            raise OptionError(f"{label} names no bucket. Write hf://buckets/OWNER/BUCKET/FOLDER.")
        if not hasattr(HfApi, "batch_bucket_files"):
            raise OptionError(f"This huggingface_hub cannot write to {label}. Upgrade it.")
        self._bucket = "/".join(steps[:2])
        self._root = steps[2:]
        self._token = options.get("token")
        self._api = HfApi(endpoint=options.get("endpoint"), token=self._token)

    def list(self, folder: str) -> dict[str, int]:
        path = self._path(folder)
        prefix = f"{path}/" if path else ""

        def find() -> dict[str, int]:
            # The server matches the prefix as text, so it lists this folder's namesakes too.
            found = self._api.list_bucket_tree(self._bucket, path, recursive=True)
            files = (item for item in found if isinstance(item, huggingface_hub.BucketFile))
            inside = (file for file in files if file.path.startswith(prefix))
            return {file.path.removeprefix(prefix): file.size for file in inside}

        try:
            return self._calls.call("the listing", find)
        except EntryNotFoundError:
            return {}

    def stat(self, name: str) -> FileInfo:
        path = self._path(name)
        if not path:
            raise IsADirectoryError(name)

        def describe() -> Any:
            return next(iter(self._api.get_bucket_paths_info(self._bucket, [path])), None)

        if file := self._calls.call(name or "the listing", describe):
            return FileInfo(name, file.size, file.xet_hash)
        raise IsADirectoryError(name) if self.list(name) else FileNotFoundError(name)

    def read(self, name: str, start: int, end: int) -> bytes:
        path = quote(self._path(name), safe="")
        url = f"{self._api.endpoint}/buckets/{self._bucket}/resolve/{path}"
        headers = build_hf_headers(token=self._token) | {"Range": f"bytes={start}-{end - 1}"}

        def get() -> bytes:
            reply = get_session().get(url, headers=headers, follow_redirects=True)
            if reply.status_code == 404:
                raise FileNotFoundError(name)
            hf_raise_for_status(reply)
            if not reply.headers.get("Content-Range", "bytes 0-").startswith(f"bytes {start}-"):
                raise TransientError("the server sent another range")
            return reply.content

        return self._calls.call(name, get, end - start)

    def remove(self, names: Iterable[str]) -> None:
        paths = map(self._path, names)
        while some := [*itertools.islice(paths, _REMOVALS_PER_CALL)]:
            remove = partial(self._api.batch_bucket_files, self._bucket, delete=some)
            self._calls.call("the removal of files", remove)

    def _put(self, name: str, data: bytes) -> None:
        self._add(name, data, len(data))

    def _upload(self, name: str, blocks: Iterator[Block]) -> None:
        with tempfile.TemporaryDirectory(prefix="layerfeed-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "upload")
            with path.open("wb") as file:
                file.writelines(block.data for block in blocks)
            self._add(name, path, path.stat().st_size)

    def _add(self, name: str, content: bytes | Path, size: int) -> None:
        def add() -> None:
            self._api.batch_bucket_files(self._bucket, add=[(content, self._path(name))])

        shows_bars = not are_progress_bars_disabled()
        if shows_bars:  # Each upload would draw its own, through the job's.
            disable_progress_bars()
        try:
            self._calls.call(name, add, size)
        finally:
            if shows_bars:
                enable_progress_bars()

    def _path(self, name: str) -> str:
        return "/".join(filter(None, [*self._root, name]))
