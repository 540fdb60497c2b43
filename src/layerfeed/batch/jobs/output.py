"""Where finished rows are saved. Each row's id names its job, so the rows are the resume state."""

import contextlib
import errno
import json
import logging
import os
import re
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import lock_descriptor
from fsspec.utils import infer_compression

from layerfeed.common import text
from layerfeed.common.errors import OptionError, StoreError
from layerfeed.storage.destination import Destination

log = logging.getLogger("layerfeed")
VERSION = 1
_ROW_ID = re.compile(r"batch_req_v(?P<version>\d+)_(?P<job>[0-9a-f]+)_(?P<index>\d+)")
_PART_NAME = re.compile(r"v(?P<version>\d+)_(?P<job>[0-9a-f]+)_[0-9a-f]+\.jsonl")
_PADDING = b" \t\r\n\0"  # A crash can leave zeros at the end of a file.


class Output(ABC):
    """The results of a job, and a tally of the rows that they hold.

    `saved` has a byte for each row of the input, which is 1 once its result is saved. `count` is
    the number of those, and `failures` the number of errors among them.
    """

    def __init__(self, label: str, job: str, total: int) -> None:
        self.label = label
        self.job = job
        self._reset_tally(total)

    def row_id(self, index: int) -> str:
        return f"batch_req_v{VERSION}_{self.job}_{index}"

    def save(self, rows: list[bytes]) -> None:
        """Add lines of output. They are durable once this returns."""
        if rows:
            self._append(b"".join(rows))
            for row in rows:
                self._tally(row)

    @abstractmethod
    def finish(self) -> None:
        """Give the output its final form, once every row has been saved."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _append(self, data: bytes) -> None: ...

    def _reset_tally(self, total: int) -> None:
        self.saved = bytearray(total)
        self.count = 0
        self.failures = 0

    def _load(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        """Tally stored lines. It yields each whole one, and whether it adds a row."""
        for line in lines:
            row = text.without_mark(line).strip(_PADDING)
            if not line.endswith(b"\n") and self._is_cut(row):
                return
            is_new = self._tally(row) if row else False
            yield line, is_new

    def _is_cut(self, row: bytes) -> bool:
        """Whether it is the start of one of this job's rows, and less than all of it."""
        start = b'{"id": "' + self.row_id(0).removesuffix("0").encode()
        if not (row.startswith(start) or start.startswith(row)):
            return False
        try:
            json.JSONDecoder().raw_decode(text.decode(row))
        except (ValueError, RecursionError):
            return True
        return False

    def _tally(self, row: bytes) -> bool:
        """Count a row as saved, and return whether it is new. It raises for any other content."""
        try:
            fields = json.loads(row)
            row_id = _ROW_ID.fullmatch(fields["id"])
        except (ValueError, LookupError, TypeError, RecursionError):
            row_id = None
        if row_id is None:
            raise self._foreign_content()
        self._check_job(row_id)
        index = int(row_id["index"])
        if index >= len(self.saved):
            raise self._foreign_content()
        if self.saved[index]:
            return False
        self.saved[index] = 1
        self.count += 1
        if fields.get("error") is not None:
            self.failures += 1
        return True

    def _check_job(self, name: re.Match[str]) -> None:
        """Refuse a row's id, or a part's name, that is of another version or another job."""
        version = name["version"]
        if int(version) != VERSION:
            raise OptionError(f"{self.label} is in format version {version}. Upgrade layerfeed.")
        if name["job"] != self.job:
            cause = "is the output of a job with another input, model, adapter or dtype"
            raise self._refusal(cause)

    def _foreign_content(self) -> OptionError:
        cause = "holds something other than this job's rows, and is left as it is"
        if self.count:
            cause += ". Remove any line that was damaged"
        return self._refusal(cause)

    def _refusal(self, cause: str) -> OptionError:
        return OptionError(f"{self.label} {cause}. Give another output, or move this one away.")


def open_output(url: str, options: Mapping[str, Any], job: str, total: int) -> Output:
    """Open the output of a job of `total` rows, and tally those that it holds already."""
    if url == "-" or url.endswith(("/", "\\")) or infer_compression(url):
        raise OptionError(
            "The output must be a plain file, so that it can resume. Name one, such as out.jsonl."
        )
    parts = Destination(f"{url}.parts", options)
    if parts.local is None:
        return _Parts(url, parts, options, job, total)
    path = Path(str(parts.local).removesuffix(".parts"))
    return _File(path, job, total)


class _File(Output):
    """An output on this machine, to which rows are appended."""

    def __init__(self, path: Path, job: str, total: int) -> None:
        super().__init__(str(path), job, total)
        if path.exists() and not path.is_file():
            raise OptionError(f"{path} is not a file. Give the name of one, such as out.jsonl.")
        self._path = path
        with self._explained(), contextlib.ExitStack() as on_failure:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = on_failure.enter_context(path.open("a+b"))
            self._lock()
            self._resume()
            on_failure.pop_all()

    def finish(self) -> None:
        """The file is in its final form already."""

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A failed write has been reported.
            self._file.close()

    def _lock(self) -> None:
        """Keep other jobs out until the file is closed."""
        if sys.platform == "win32":  # There a lock would keep readers out too.
            return
        try:
            is_ours = lock_descriptor(self._file.fileno(), blocking=False)
        except OSError as error:  # Some network drives have no locks.
            log.warning("Cannot lock %s: %s. Start no second job on it.", self.label, error)
            return
        if not is_ours:
            raise OptionError(f"Another process is writing {self.label}. Wait for it, or stop it.")

    def _resume(self) -> None:
        """Tally the saved rows, and drop a last line that a kill cut short."""
        self._file.seek(0)
        whole_size = 0
        ends_a_line = True
        for line, _ in self._load(self._file):
            whole_size += len(line)
            ends_a_line = line.endswith(b"\n")
        size = self._file.seek(0, os.SEEK_END)
        if whole_size < size:
            self._file.truncate(whole_size)
        if not ends_a_line:
            self._append(b"\n")

    def _append(self, data: bytes) -> None:
        with self._explained():
            self._file.write(data)
            self._file.flush()
            os.fsync(self._file.fileno())
            written = os.fstat(self._file.fileno())
            if not os.path.samestat(written, self._path.stat()):
                raise FileExistsError(errno.EEXIST, "another file has taken its place")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn an error of the file system into one of ours."""
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot write {self.label}: {error.strerror}. Mend that, and run the same "
                "command: saved rows are kept."
            ) from None


class _Parts(Output):
    """An output in a bucket.

    An object cannot grow, so rows are saved as parts beside it, and joined at the end.
    """

    def __init__(
        self, url: str, parts: Destination, options: Mapping[str, Any], job: str, total: int
    ) -> None:
        super().__init__(parts.label.removesuffix(".parts"), job, total)
        folder, _, self._name = url.rpartition("/")
        if not self._name or folder.endswith(":/"):
            raise OptionError(f"{self.label} is not a file. Give the name of one in a bucket.")
        self._parts = parts
        self._folder = Destination(folder, options)
        self._is_joined = False
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._resume()
            on_failure.pop_all()

    def finish(self) -> None:
        """Join the parts into the output, and remove them."""
        self._parts.look()
        parts = [name for name in self._parts.sizes if self._is_our_part(name)]
        if not self._is_joined:
            if self._folder.has_file(self._name):  # Hours may have passed since it was checked.
                self._tally_file(self._folder, self._name)
            self._folder.write(self._name, self._each_row_once(parts))
        for name in parts:
            self._parts.remove(name)

    def close(self) -> None:
        self._parts.close()
        self._folder.close()

    def _resume(self) -> None:
        """Tally the rows in the output and in its parts."""
        self._parts.look()
        for name in self._parts.sizes:
            part_name = _PART_NAME.fullmatch(name)
            if part_name is None:
                raise self._foreign_content()
            self._check_job(part_name)
        if self._folder.has_file(self._name):
            self._tally_file(self._folder, self._name)
            self._is_joined = self.count == len(self.saved)
        if self._is_joined:
            return
        # This shows at once that writing works. An output that was cut short becomes a part.
        earlier_rows = self._folder.lines(self._name) if self.count else []
        self._parts.write(self._new_part_name(), earlier_rows)
        for name in self._parts.sizes:
            self._tally_file(self._parts, name)

    def _tally_file(self, place: Destination, name: str) -> None:
        for _ in self._load(place.lines(name)):
            pass

    def _each_row_once(self, parts: list[str]) -> Iterator[bytes]:
        """The rows of these parts without repeats, since two workers may have run at once."""
        total = len(self.saved)
        self._reset_tally(total)
        for name in parts:
            for line, is_new in self._load(self._parts.lines(name)):
                if is_new:
                    yield text.without_mark(line).rstrip() + b"\n"
        if self.count < total:
            raise StoreError(f"Parts of {self.label} have gone. Run the same command again.")

    def _append(self, data: bytes) -> None:
        self._parts.write(self._new_part_name(), [data])

    def _is_our_part(self, name: str) -> bool:
        part_name = _PART_NAME.fullmatch(name)
        return part_name is not None and part_name["job"] == self.job

    def _new_part_name(self) -> str:
        """A name that sorts in the order of writing, and that no other worker would choose."""
        return f"v{VERSION}_{self.job}_{self.count:012x}{uuid.uuid4().hex[:12]}.jsonl"
