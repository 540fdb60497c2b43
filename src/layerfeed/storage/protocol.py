"""What every store offers."""

import builtins
from dataclasses import dataclass, field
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
class FileWithAlias(FileInfo):
    """A file whose version the first release spelled as `former_version`.

    The disk caches and unfinished copies of that release know the file by it.
    """

    former_version: str = field(default="", compare=False)


@dataclass(frozen=True)
class LocalFile(FileWithAlias):
    """A file on this machine, so reading it again costs no network traffic."""


@dataclass(frozen=True)
class MountedFile(FileWithAlias):
    """A file on a network mount, which is as remote as one in a bucket. `path` has no links."""

    path: str = ""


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

    async def go_offline(self, *, needs_weights: bool) -> str | None:
        """Use that copy alone from now on, and return its version. Return None if there is none.

        With `needs_weights`, a copy of the small files alone does not count.
        """


@runtime_checkable
class KnowsDigests(Protocol):
    """A store whose server says what its files should hash to, as the Hub does."""

    def sha256_of(self, name: str) -> str | None:
        """The digest in hexadecimal, if the server gave one when `stat` asked for the file."""


def as_formerly_known(file: FileInfo) -> FileInfo:
    """The file with the version that the first release gave it."""
    former = file.former_version if isinstance(file, FileWithAlias) else ""
    return FileInfo(file.name, file.size, former or file.version)


def check_range(file: FileInfo, offset: int, buffer: memoryview) -> None:
    """Raise unless the file has enough bytes from `offset` on to fill the buffer."""
    if offset < 0 or offset + len(buffer) > file.size:
        raise StoreError(
            f"Bytes {offset} to {offset + len(buffer)} lie outside {file.name}, "
            f"which has {file.size}."
        )
