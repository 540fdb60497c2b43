"""What every store offers."""

import builtins
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from layerfeed.common.errors import StoreError

PAGE = 4096
"""A read is fastest when its buffer's address and its file offset are equal modulo this."""
PAGE_ALIGNED_FROM = 1 << 18
"""A smaller read is not worth the padding."""


@dataclass(frozen=True)
class FileInfo:
    """One version of one file. `version` is any text that changes when the content does."""

    name: str
    size: int
    version: str


@dataclass(frozen=True)
class LocalFile(FileInfo):
    """A file on this machine, so reading it again costs no network traffic."""


@runtime_checkable
class Store(Protocol):
    """Read-only access to one folder. Names are relative to it and use `/`.

    All calls come from one event loop, many at a time.
    """

    async def list(self) -> builtins.list[str]:
        """Name the files, those in subfolders too, or raise `NotImplementedError`."""

    async def stat(self, name: str) -> FileInfo:
        """Describe a file as it is now, or raise `FileNotFoundError`."""

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        """Fill the whole buffer from that version of the file, or raise.

        A `TransientError` asks for a retry. Once the call returns, raises or is cancelled,
        nothing may write to the buffer.
        """

    async def aclose(self) -> None:
        """Release threads, sockets and files. It may be called twice."""


@runtime_checkable
class CanGoOffline(Protocol):
    """A store that can fall back on a copy on this machine, as the Hub's can on the Hub cache."""

    async def go_offline(self) -> str | None:
        """Use that copy alone from now on, and return its version. Return None if there is none."""


@runtime_checkable
class KnowsDigests(Protocol):
    """A store whose server says what its files should hash to, as the Hub does."""

    def sha256_of(self, name: str) -> str | None:
        """The digest in hexadecimal, if the server gave one when `stat` asked for the file."""


def check_range(file: FileInfo, offset: int, buffer: memoryview) -> None:
    """Raise unless the file has enough bytes from `offset` on to fill the buffer."""
    if offset < 0 or offset + len(buffer) > file.size:
        raise StoreError(
            f"Bytes {offset} to {offset + len(buffer)} lie outside {file.name}, "
            f"which has {file.size}."
        )
