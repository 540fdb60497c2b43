"""Writing to Google Cloud Storage, by resumable uploads through gcsfs."""

from collections.abc import Iterator
from functools import partial

from gcsfs.core import initiate_upload

from layerfeed.common.errors import TransientError
from layerfeed.storage.writing.fsspec import FsspecTarget
from layerfeed.storage.writing.target import Block, Body


class GcsTarget(FsspecTarget):
    """A block is safe to send again, because the server skips the bytes that it has."""

    def _upload(self, name: str, blocks: Iterator[Block]) -> None:
        bucket, key, _ = self._files.split_path(self._path(name))
        session = self._calls.run(name, lambda: initiate_upload(self._files, bucket, key))
        if not isinstance(session, str):  # A zonal bucket takes only gcsfs's own stream.
            self._calls.run(name, session.close)
            super()._upload(name, blocks)
            return
        for block in blocks:
            self._calls.run(name, partial(self._send, session, block))

    async def _send(self, session: str, block: Block) -> None:
        end = block.offset + len(block.data)
        headers = {
            "Content-Range": f"bytes {block.offset}-{end - 1}/{end if block.is_last else '*'}",
            "Content-Length": str(len(block.data)),
            "Content-Type": "application/octet-stream",
        }
        reply, stored = await self._files._call(
            "PUT", session, headers=headers, data=Body(block.data)
        )
        # It describes the object once that is whole, and until then says which bytes it has.
        is_kept = bool(stored) if block.is_last else reply.get("Range") == f"bytes=0-{end - 1}"
        if not is_kept:
            raise TransientError("the server kept only part of a block")
