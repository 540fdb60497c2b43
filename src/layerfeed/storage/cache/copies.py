"""The folder of the quantized copies that `compression=` has made, which processes share."""

import contextlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from layerfeed.common.errors import OptionError
from layerfeed.storage.cache.folder import cache_root
from layerfeed.storage.urls import redact

log = logging.getLogger("layerfeed")
_VERSIONED_NAME = "layerfeed-quantized-v1"
_ABOUT = re.compile(r"[0-9a-f]{32}\.json")


class UnwritableError(OptionError):
    """The folder cannot be made or changed."""


class Names(NamedTuple):
    """What a source is called here, if it is remote and if it is a folder."""

    remote: str
    local: str

    @classmethod
    def of(cls, source: str) -> "Names":
        label = redact(source).rstrip("/")
        is_repository = label.startswith("hf://") and not label.startswith("hf://buckets/")
        remote = label.removeprefix("hf://") if is_repository else label
        return cls(remote, os.path.realpath(Path(label.removeprefix("file://")).expanduser()))


@dataclass(frozen=True)
class About:
    source: str
    format: str


@dataclass(frozen=True)
class Copy:
    """`path` is an ordinary checkpoint's folder, once the copy is finished."""

    path: Path
    about: About
    size: int
    last_used: float

    @property
    def is_finished(self) -> bool:
        return (self.path / "config.json").exists()


class CopyFolder:
    """Each copy has a folder, and beside it a description and a lock."""

    def __init__(self, cache_dir: str | os.PathLike[str] | None) -> None:
        self.path = cache_root(cache_dir) / _VERSIONED_NAME

    def scan(self) -> list[Copy]:
        """Find the copies, and return the least recently used first."""
        copies = []
        for description in self.path.glob("*.json"):
            if _ABOUT.fullmatch(description.name):
                with contextlib.suppress(OSError):  # Another process may be removing it.
                    copies.append(_scan_one(description))
        return sorted(copies, key=lambda copy: copy.last_used)

    @contextlib.contextmanager
    def using(self, path: Path, about: About) -> Iterator[None]:
        """Mark a copy as used now, and keep other writers from it."""
        lock = FileLock(path.with_suffix(".lock"))
        with contextlib.ExitStack() as held:
            try:
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # Weights may be private.
                held.enter_context(_acquired(lock, about))
                path.with_suffix(".json").write_text(json.dumps(asdict(about)))
            except OSError as error:
                raise UnwritableError(
                    f"Cannot keep a quantized copy in {self.path}: {error}. "
                    "Pass a cache_dir that can be written to."
                ) from None
            yield

    def latest(self, request: str) -> Path | None:
        """The copy that this request last led to, for when its source cannot be asked."""
        try:
            return self.path / (self.path / f"{request}.latest").read_text()
        except OSError:
            return None

    def set_latest(self, request: str, path: Path | None) -> None:
        note = self.path / f"{request}.latest"
        if path is None:
            note.unlink(missing_ok=True)
        elif path != self.latest(request):
            note.write_text(path.name)

    def remove(self, copy: Copy) -> None:
        try:
            with FileLock(copy.path.with_suffix(".lock"), timeout=0):
                (copy.path / "config.json").unlink(missing_ok=True)  # So that no half of it opens.
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(copy.path)
                copy.path.with_suffix(".json").unlink(missing_ok=True)
                for note in self.path.glob("*.latest"):
                    if self.latest(note.stem) == copy.path:
                        self.set_latest(note.stem, None)
        except Timeout:
            raise OptionError(
                f"Another process is quantizing {copy.about.source}. Stop it, and clear again."
            ) from None


def _acquired(lock: FileLock, about: About) -> contextlib.AbstractContextManager[object]:
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        log.warning("Waiting for another process, which is quantizing %s.", about.source)
        return lock.acquire()


def _scan_one(description: Path) -> Copy:
    path = description.with_suffix("")
    try:
        found = json.loads(description.read_bytes())
        about = About(*(found[field.name] for field in fields(About)))
    except (ValueError, KeyError, TypeError):
        about = About("(unknown)", "quantized")
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    return Copy(path, about, size, description.stat().st_mtime)
