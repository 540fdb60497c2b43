"""Where finished rows are saved. Each row's id names its job, so the rows are the resume state."""

import codecs
import contextlib
import errno
import json
import os
import re
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fsspec.utils import infer_compression

from layerfeed.common.errors import OptionError, StoreError
from layerfeed.storage.destination import Destination

VERSION = 1
_ID = re.compile(r"batch_req_v(\d+)_([0-9a-f]+)_(\d+)")
_PART = re.compile(r"v(\d+)_([0-9a-f]+)_[0-9a-f]+\.jsonl")


class Output:
    """`saved` has a byte for each row of the input."""

    def __init__(self, label: str, job: str, count: int) -> None:
        self.label, self.job = label, job
        self.saved = bytearray(count)
        self.count = self.failures = 0

    def row_id(self, index: int) -> str:
        return f"batch_req_v{VERSION}_{self.job}_{index}"

    def save(self, rows: list[bytes]) -> None:
        """They are durable once this returns."""
        if rows:
            self._append(b"".join(rows))
            for row in rows:
                self._note(row)

    def finish(self) -> None:
        """Every row has been saved."""

    def close(self) -> None:
        pass

    def _append(self, data: bytes) -> None:
        raise NotImplementedError

    def _load(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        """Each line that is whole, and whether it is a row that was not known yet."""
        for line in lines:
            text = line.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\0")
            if not line.endswith(b"\n") and self._is_cut(text):
                return
            yield line, bool(text) and self._note(text)

    def _is_cut(self, text: bytes) -> bool:
        """Whether it is the start of one of our rows, and less than all of it."""
        start = b'{"id": "' + self.row_id(0).encode()[:-1]
        with contextlib.suppress(ValueError, RecursionError):
            json.JSONDecoder().raw_decode(text.decode(errors="replace"))
            return False
        return start.startswith(text) or text.startswith(start)

    def _note(self, text: bytes) -> bool:
        try:
            row = json.loads(text)
            match = _ID.fullmatch(row["id"])
        except (ValueError, LookupError, TypeError, RecursionError):
            match = None
        index = int(self._check(match)[3])
        if index >= len(self.saved):
            self._check(None)
        if is_new := not self.saved[index]:
            self.saved[index] = 1
            self.count += 1
            self.failures += row.get("error") is not None
        return is_new

    def _check(self, match: re.Match[str] | None) -> re.Match[str]:
        if match is None:
            cause = "holds something other than this job's rows, and is left as it is"
            cause += ". Remove any line that was damaged" if self.count else ""
        elif int(match[1]) != VERSION:
            raise OptionError(f"{self.label} is in format version {match[1]}. Upgrade layerfeed.")
        elif match[2] != self.job:
            cause = "is the output of a job with another input, model, adapter or dtype"
        else:
            return match
        raise OptionError(f"{self.label} {cause}. Give another output, or move this one away.")


def open_output(url: str, options: Mapping[str, Any], job: str, count: int) -> Output:
    if url == "-" or url.endswith(("/", "\\")) or infer_compression(url):
        raise OptionError(
            "The output must be a plain file, so that it can resume. Name one, such as out.jsonl."
        )
    parts = Destination(f"{url}.parts", options)
    if parts.local is None:
        return _Parts(url, parts, options, job, count)
    return _File(Path(str(parts.local).removesuffix(".parts")), job, count)


class _File(Output):
    """Rows are appended. A last line that a kill cut short is dropped."""

    def __init__(self, path: Path, job: str, count: int) -> None:
        super().__init__(str(path), job, count)
        if path.exists() and not path.is_file():
            raise OptionError(f"{path} is not a file. Give the name of one, such as out.jsonl.")
        with self._explained(), contextlib.ExitStack() as on_failure:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = on_failure.enter_context(path.open("a+b"))
            self._lock()
            self._file.seek(0)
            end, last = 0, b"\n"
            for last, _ in self._load(self._file):
                end += len(last)
            if end < self._file.seek(0, os.SEEK_END):
                self._file.truncate(end)
            if not last.endswith(b"\n"):
                self._append(b"\n")
            on_failure.pop_all()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A failed write has been reported.
            self._file.close()

    def _append(self, data: bytes) -> None:
        with self._explained():
            self._file.write(data)
            self._file.flush()
            os.fsync(self._file.fileno())
            if not os.path.samestat(os.fstat(self._file.fileno()), Path(self.label).stat()):
                raise FileExistsError(errno.EEXIST, "another file has taken its place")

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OptionError(
                    f"Another process is writing {self.label}. Wait for it, or stop it."
                ) from None
            except OSError:  # Some network drives have no locks.
                pass

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot write {self.label}: {error.strerror}. Mend that, and run the same "
                "command: saved rows are kept."
            ) from None


class _Parts(Output):
    """An object cannot grow, so rows are saved as parts beside it, and joined at the end."""

    def __init__(
        self, url: str, parts: Destination, options: Mapping[str, Any], job: str, count: int
    ) -> None:
        super().__init__(parts.label.removesuffix(".parts"), job, count)
        folder, _, self._name = url.rpartition("/")
        if not self._name or folder.endswith(":/"):
            raise OptionError(f"{self.label} is not a file. Give the name of one in a bucket.")
        self._parts, self._folder = parts, Destination(folder, options)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._resume()
            on_failure.pop_all()

    def finish(self) -> None:
        self._parts.look()
        parts = [n for n in self._parts.sizes if (m := _PART.fullmatch(n)) and m[2] == self.job]
        if not self._is_joined:
            if self._folder.has_file(self._name):  # Hours may have passed since it was checked.
                self._take_in(self._folder.lines(self._name))
            self._folder.write(self._name, self._each_row_once(parts))
        for name in parts:
            self._parts.remove(name)

    def close(self) -> None:
        self._parts.close()
        self._folder.close()

    def _resume(self) -> None:
        self._parts.look()
        for name in self._parts.sizes:
            self._check(_PART.fullmatch(name))
        exists = self._folder.has_file(self._name)
        self._take_in(self._folder.lines(self._name) if exists else ())
        self._is_joined = exists and self.count == len(self.saved)
        if self._is_joined:
            return
        # This shows at once that writing works. An output that was cut short becomes a part.
        self._parts.write(self._new_part(), self._folder.lines(self._name) if self.count else [])
        for name in self._parts.sizes:
            self._take_in(self._parts.lines(name))

    def _take_in(self, lines: Iterable[bytes]) -> None:
        for _ in self._load(lines):
            pass

    def _each_row_once(self, parts: list[str]) -> Iterator[bytes]:
        """Two workers may have run the job at once."""
        self.saved, self.count, self.failures = bytearray(len(self.saved)), 0, 0
        for name in parts:
            rows = self._load(self._parts.lines(name))
            yield from (
                line.removeprefix(codecs.BOM_UTF8).rstrip() + b"\n" for line, new in rows if new
            )
        if self.count < len(self.saved):
            raise StoreError(f"Parts of {self.label} have gone. Run the same command again.")

    def _append(self, data: bytes) -> None:
        self._parts.write(self._new_part(), [data])

    def _new_part(self) -> str:
        return f"v{VERSION}_{self.job}_{self.count:012x}{uuid.uuid4().hex[:12]}.jsonl"
