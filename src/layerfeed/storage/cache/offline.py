"""What the disk cache keeps beside a Hub model's weights, so that it opens with no network."""

import io
import json
import zipfile
from typing import NamedTuple, Protocol, runtime_checkable

from layerfeed.storage.cache.folder import RECORD, CacheFolder, key_of
from layerfeed.storage.protocol import FileInfo

_INDEX = "index.json"
_MOST_BYTES = 256 << 20  # It is held in memory while the model opens.


class RecordedFile(NamedTuple):
    """What the Hub said of a file. `copy` is where a Hub cache without blobs has its bytes."""

    size: int
    digest: str
    xet_hash: str
    copy: str


class OfflineRecord:
    """The Hub's answers while a model opened: its commit, files, headers, config and tokenizer.

    `files` has None for a name that the commit lacks. Ranges are added only while it `is_open`.
    """

    def __init__(self, source: str, revision: str, *, is_open: bool = False) -> None:
        self.source = source
        self.is_open = is_open
        self.commit = ""
        self.listing: list[str] | None = None
        self.files: dict[str, RecordedFile | None] = {}
        self._revision = revision
        self._ranges: dict[tuple[str, int, int], bytes] = {}
        self._size = 0

    @property
    def key(self) -> str:
        return key_of(self.source, FileInfo(RECORD, 0, self._revision))

    @property
    def present(self) -> list[str]:
        return [name for name, file in self.files.items() if file]

    def add_range(self, name: str, offset: int, data: memoryview) -> None:
        if self.is_open and self._size + len(data) <= _MOST_BYTES:
            self._ranges[name, offset, len(data)] = bytes(data)
            self._size += len(data)

    def drop_ranges(self) -> None:
        """Free the memory, and add no more."""
        self.is_open = False
        self._ranges = {}

    def read_into(self, name: str, offset: int, buffer: memoryview) -> bool:
        """Fill the buffer from the ranges that were kept. Return False if they lack any of it."""
        if not buffer:
            return True
        wanted = (name, offset, len(buffer))
        for held in [wanted] if wanted in self._ranges else self._ranges:
            held_name, start, size = held
            if held_name == name and start <= offset < start + size:
                piece = memoryview(self._ranges[held])[offset - start :][: len(buffer)]
                buffer[: len(piece)] = piece
                return self.read_into(name, offset + len(piece), buffer[len(piece) :])
        return False

    def to_bytes(self) -> bytes:
        ranges = sorted(self._ranges)
        index = {"commit": self.commit, "listing": self.listing, "files": self.files}
        output = io.BytesIO()
        with zipfile.ZipFile(output, "w") as archive:
            archive.writestr(_INDEX, json.dumps(index | {"ranges": ranges}))
            for number, held in enumerate(ranges):
                archive.writestr(str(number), self._ranges[held])
        return output.getvalue()

    def saved_in(self, folder: CacheFolder) -> "OfflineRecord | None":
        """The record that an earlier run left for the same source. None if absent or damaged."""
        saved = OfflineRecord(self.source, self._revision)
        try:
            with zipfile.ZipFile(folder.path / self.key / RECORD) as archive:
                index = json.loads(archive.read(_INDEX))
                saved.commit = index["commit"]
                saved.listing = index["listing"]
                for name, about in index["files"].items():
                    saved.files[name] = about and RecordedFile(*about)
                for number, (name, offset, size) in enumerate(index["ranges"]):
                    saved._ranges[name, offset, size] = archive.read(str(number))
        except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile):
            return None
        return saved


@runtime_checkable
class KeepsRecord(Protocol):
    """A store that can do without its server, given a record and the disk cache."""

    record: OfflineRecord
    offline: bool
