"""Writing to Azure Blob Storage. adlfs finds the credentials, and the SDK's client uploads."""

import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

from layerfeed.storage.writing.fsspec import FsspecTarget
from layerfeed.storage.writing.target import Block, Body


class AzureTarget(FsspecTarget):
    """Blocks are staged, and stay unseen until their list is committed. Both are safe to repeat."""

    def _upload(self, name: str, blocks: Iterator[Block]) -> None:
        container, key, _ = self._files.split_path(self._path(name))
        blob = self._files.service_client.get_blob_client(container, key)
        ids = []
        for block in blocks:
            # Two workers may stage blocks for one blob at once.
            ids.append(uuid.uuid4().hex)
            self._calls.run(name, partial(_stage, blob, ids[-1], block.data))
        self._calls.run(name, lambda: blob.commit_block_list(ids))


async def _stage(blob: Any, block_id: str, data: bytes) -> None:
    await blob.stage_block(block_id, Body(data), length=len(data))
