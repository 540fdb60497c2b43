"""The disk cache's folder, which processes share. It touches only names of its own making."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from layerfeed.common.sizes import round_up
from layerfeed.storage.cache.entries import Entry
from layerfeed.storage.protocol import PAGE, FileInfo

_VERSIONED_NAME = "layerfeed-cache-v1"
_KEY = re.compile("[0-9a-f]{32}")
_RANGE = re.compile(r"(\d+)-(\d+)\.range")
_UNFINISHED = re.compile(r"\d+-\d+\.unfinished")
_ABOUT = "about.json"
RECORD = "offline-v1.zip"
_UNFINISHED_RECORD = "0-0.unfinished"
_LOCK_SECONDS = 60
OWN_BYTES = 2 * PAGE  # The folder, and the count of bytes in use.
BYTES_PER_FILE = 2 * PAGE  # Its subfolder and its description.


def default_cache_dir() -> Path:
    if sys.platform == "win32" and os.environ.get("LOCALAPPDATA"):
        return Path(os.environ["LOCALAPPDATA"], "layerfeed")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "layerfeed")


def cache_root(cache_dir: str | os.PathLike[str] | None) -> Path:
    """The folder that `cache_dir=` stands for."""
    return Path(cache_dir or default_cache_dir()).expanduser().absolute()


def key_of(source: str, file: FileInfo) -> str:
    """The name of the subfolder for one version of one remote file."""
    identity = json.dumps([source, file.name, file.size, file.version])
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


def disk_use(entry: Entry) -> int:
    """The room that an entry takes on the disk: whole pages, and its name in the folder."""
    return room_for(entry.file_size)


def room_for(file_size: int) -> int:
    return round_up(file_size, PAGE) + 64


@dataclass(frozen=True)
class CachedFile:
    """What the cache holds of one remote file, or else the record of one Hub model."""

    key: str
    source: str
    last_used: float
    entries: list[Entry]
    record_bytes: int

    @property
    def disk_use(self) -> int:
        return BYTES_PER_FILE + self.record_bytes + sum(map(disk_use, self.entries))


class CacheFolder:
    """A subfolder of entries for each remote file, and a ledger of the bytes that all use."""

    def __init__(self, cache_dir: str | os.PathLike[str] | None) -> None:
        self.path = cache_root(cache_dir) / _VERSIONED_NAME
        self._threads = threading.Lock()
        self._ledger = self.path / "bytes-in-use"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes out. It creates the folder if need be."""
        with self._threads:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # Weights may be private.
            with FileLock(self.path / "lock", timeout=_LOCK_SECONDS):
                yield

    def nearest_existing(self) -> Path:
        return next(path for path in (self.path, *self.path.parents) if path.exists())

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.nearest_existing()).free

    def scan(self) -> list[CachedFile]:
        """Find the cached files, and return the least recently used first."""
        files = []
        for folder in self.path.iterdir() if self.path.is_dir() else ():
            if _KEY.fullmatch(folder.name) and not folder.is_symlink():
                with contextlib.suppress(OSError):  # Another process may be removing it.
                    files.append(self._scan_one(folder))
        return sorted(files, key=lambda file: file.last_used)

    def describe(self, key: str, source: str, name: str) -> None:
        """Record which remote file a key stands for, and mark it as used now."""
        (self.path / key).mkdir(exist_ok=True)
        about = self.path / key / _ABOUT
        about.unlink(missing_ok=True)
        about.write_text(json.dumps({"source": source, "file": name}))

    def save_record(self, key: str, data: bytes) -> None:
        """Replace the record of a Hub model. The caller holds the lock."""
        unfinished = self.path / key / _UNFINISHED_RECORD
        unfinished.write_bytes(data)
        unfinished.replace(self.path / key / RECORD)

    def remove(self, file: CachedFile) -> None:
        folder = self.path / file.key
        for path in folder.iterdir():
            is_entry = _RANGE.fullmatch(path.name) or _UNFINISHED.fullmatch(path.name)
            if is_entry or path.name in (_ABOUT, RECORD):
                path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It stays if something else has been put in it.
            folder.rmdir()

    def remove_unfinished(self, file: CachedFile) -> None:
        """Remove the entries that a crash left half written. A live writer loses its own."""
        for path in (self.path / file.key).iterdir():
            if _UNFINISHED.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    path.unlink()

    def recount(self) -> int:
        """Count the bytes in use, and correct the ledger. The caller holds the lock."""
        used = OWN_BYTES + sum(file.disk_use for file in self.scan())
        self._set_used(used)
        return used

    def add(self, entry: Entry, data: memoryview, budget: int) -> bool:
        """Write an entry, if the budget has room for it.

        Return whether it is there now, or is being written by another process.
        """
        unfinished = entry.path.with_suffix(".unfinished")
        with self.locked():
            if entry.path.exists() or unfinished.exists():
                return True
            used = self._used() + disk_use(entry)
            if used > budget or not entry.path.parent.is_dir():
                return False
            self._set_used(used)
            file = unfinished.open("xb")
        try:
            with file:
                entry.write(file, data)
            with self.locked():  # So that a count never sees it under both names, or neither.
                unfinished.replace(entry.path)
        except FileNotFoundError:
            return False
        except OSError:
            unfinished.unlink(missing_ok=True)
            raise
        return True

    def discard(self, entry: Entry) -> None:
        with self.locked(), contextlib.suppress(FileNotFoundError):
            entry.path.unlink()
            self._set_used(self._used() - disk_use(entry))

    def _used(self) -> int:
        """The bytes in use by the ledger, or by a new count if the ledger is lost or damaged."""
        try:
            text = self._ledger.read_text()
            if len(text) == 20 and int(text) >= OWN_BYTES:
                return int(text)
        except (OSError, ValueError):
            pass
        return self.recount()

    def _set_used(self, used: int) -> None:
        # In place: some file systems flush a file that is truncated and written again.
        with open(os.open(self._ledger, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as ledger:  # noqa: PTH123
            ledger.write(b"%020d" % used)
            ledger.truncate()

    def _scan_one(self, folder: Path) -> CachedFile:
        names = [path.name.replace(".unfinished", ".range") for path in folder.iterdir()]
        found = filter(None, map(_RANGE.fullmatch, names))
        entries = sorted(Entry(self.path, folder.name, int(m[1]), int(m[2])) for m in found)
        try:
            source = str(json.loads((folder / _ABOUT).read_bytes())["source"])
            last_used = (folder / _ABOUT).stat().st_mtime
        except (OSError, ValueError, KeyError, TypeError):
            source, last_used = "(unknown)", 0.0
        record_bytes = room_for((folder / RECORD).stat().st_size) if RECORD in names else 0
        return CachedFile(folder.name, source, last_used, entries, record_bytes)
