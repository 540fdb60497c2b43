"""Saving the tokens of the rows that are still running, so that a rerun goes on from them."""

import contextlib
import json
import logging
import re
import time
import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from layerfeed.batch.rows import Progress, Row, TokenScore
from layerfeed.common.errors import ChangedError, DeniedError, StoreError, UnreachableError
from layerfeed.storage.destination import Destination, local_path
from layerfeed.storage.urls import redact
from layerfeed.storage.writing.folder import UNFINISHED_SUFFIX

log = logging.getLogger("layerfeed")
_FORMAT = "layerfeed-tokens"
_VERSION = 1
_SUFFIX = ".layerfeed-tokens"
_WORKERS_FILE = re.compile(r"[0-9a-f]{32}\.json")
# A kill costs a hundredth of the run so far, within these bounds.
_SHARE_AT_RISK = 0.01
_LEAST_SECONDS = 1.0
_MOST_SECONDS = 30.0
_SHARE_FOR_SAVING = 0.05  # Where a save is slow, it comes more rarely than that.

# A request's index in the input, with its rows.
Running = tuple[int, Sequence[Row]]


class _Entry(NamedTuple):
    prompt: str  # A checksum, since a template that holds the date gives other tokens next day.
    progress: Progress


class SavedTokens:
    """The progress of a job's unfinished rows, in a file beside the output.

    Each worker has a file of its own in a bucket. A worker that starts takes over all that it
    finds. Nothing depends on a file: without it, its rows only start again.
    """

    def __init__(self, output_url: str, options: Mapping[str, Any], job: str) -> None:
        self._job = job
        path = local_path(output_url)
        if path:
            self._label = f"{path}{_SUFFIX}"
            self._folder = Destination(path.parent, {})
            self._name = f"{path.name}{_SUFFIX}"
        else:
            self._label = redact(f"{output_url}{_SUFFIX}")
            self._folder = Destination(f"{output_url}{_SUFFIX}", options)
            self._name = f"{uuid.uuid4().hex}.json"
        self._waiting: dict[int, dict[int, _Entry]] = {}
        """What earlier runs made of the rows that have not started, by index and choice."""
        self._taken_over: list[str] = []
        self._written = _checksum_of([])
        self._began = time.monotonic()
        self._due = self._began + _LEAST_SECONDS
        self._has_warned = False

    def close(self) -> None:
        self._folder.close()

    def load(self, saved: bytearray) -> None:
        """Read what earlier runs left of the rows whose byte in `saved` is zero."""
        with self._tolerated():
            for name in self._list():
                # Its worker is still running, or another has taken it over.
                with contextlib.suppress(ChangedError):
                    self._load_file(name, saved)

    def restore(self, index: int, rows: Sequence[Row]) -> None:
        """Give a request's rows the progress that they had."""
        entries = self._waiting.pop(index, {})
        for choice, row in enumerate(rows):
            entry = entries.get(choice)
            if entry and entry.prompt == _checksum_of_prompt(row):
                row.progress = entry.progress

    def keep(self, index: int, rows: Sequence[Row]) -> None:
        """Keep the progress of a request that stays undone, for a later run."""
        _, entries = _entries_of((index, rows))
        if entries:
            self._waiting[index] = entries

    def save_if_due(self, running: Callable[[], Iterable[Running]]) -> None:
        began = time.monotonic()
        if began < self._due:
            return
        self.save(running())
        now = time.monotonic()
        at_risk = min(max((now - self._began) * _SHARE_AT_RISK, _LEAST_SECONDS), _MOST_SECONDS)
        self._due = now + max(at_risk, (now - began) / _SHARE_FOR_SAVING)

    def save(self, running: Iterable[Running]) -> None:
        """Write the progress of these requests, and of those that have yet to be restored."""
        rows = [
            _fields_of(index, choice, entry)
            for index, entries in [*self._waiting.items(), *map(_entries_of, running)]
            for choice, entry in entries.items()
        ]
        checksum = _checksum_of(rows)
        if checksum == self._written:
            return
        about = {"format": _FORMAT, "version": _VERSION, "job": self._job, "checksum": checksum}
        with self._tolerated():
            self._folder.write(self._name, [_dump(about | {"rows": rows})])
            self._written = checksum
            self._remove(self._taken_over)
            self._taken_over = []

    def remove(self) -> None:
        """Remove the file of every worker, since the job is complete."""
        with self._tolerated():
            names = self._list()
            if self._folder.local:  # A kill during a save leaves this one.
                names.append(self._name + UNFINISHED_SUFFIX)
            self._remove(names)

    def _list(self) -> list[str]:
        if self._folder.local:
            return [self._name]
        return list(filter(_WORKERS_FILE.fullmatch, self._folder.files_in("")))

    def _load_file(self, name: str, saved: bytearray) -> None:
        file = self._folder.find(name)
        if file is None:
            return
        found = _parse(self._folder.read(name, 0, file.size), self._job)
        if found is None:
            log.warning(
                "%s is damaged, or is of another job or version. Its rows start again.", self._label
            )
            return
        if name != self._name:
            self._taken_over.append(name)
        for index, choice, entry in found:
            if not 0 <= index < len(saved) or saved[index]:
                continue
            entries = self._waiting.setdefault(index, {})
            other = entries.setdefault(choice, entry)
            if len(entry.progress.token_ids) > len(other.progress.token_ids):
                entries[choice] = entry

    def _remove(self, names: list[str]) -> None:
        with contextlib.suppress(DeniedError):  # The output has warned of this right.
            if names:
                self._folder.remove(*names)

    @contextlib.contextmanager
    def _tolerated(self) -> Iterator[None]:
        """Let the job go on without these files, for as long as it can save its results."""
        try:
            yield
        except UnreachableError:
            raise
        except StoreError as error:
            if not self._has_warned:
                log.warning(
                    "%s The job goes on, but may lose the rows in flight if it stops.", error
                )
            self._has_warned = True


def _entries_of(running: Running) -> tuple[int, dict[int, _Entry]]:
    index, rows = running
    entries = {}
    for choice, row in enumerate(rows):
        progress = row.progress  # Read once, since the engine's thread replaces it.
        if progress.token_ids:
            entries[choice] = _Entry(_checksum_of_prompt(row), progress)
    return index, entries


def _fields_of(index: int, choice: int, entry: _Entry) -> dict[str, Any]:
    return {
        "index": index,
        "choice": choice,
        "prompt": entry.prompt,
        "token_ids": entry.progress.token_ids,
        "scores": entry.progress.scores,
    }


def _parse(data: bytes, job: str) -> list[tuple[int, int, _Entry]] | None:
    """The index, the choice and the entry of each row. None unless it is a sound file of `job`."""
    try:
        fields = json.loads(data)
        found = [fields[name] for name in ("format", "version", "job", "checksum")]
        if found != [_FORMAT, _VERSION, job, _checksum_of(fields["rows"])]:
            return None
        return [(row["index"], row["choice"], _entry_from(row)) for row in fields["rows"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _entry_from(fields: dict[str, Any]) -> _Entry:
    scores = tuple(TokenScore(*score) for score in fields["scores"])
    return _Entry(fields["prompt"], Progress(tuple(fields["token_ids"]), scores))


def _dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _checksum_of(rows: object) -> str:
    return xxhash.xxh3_64_hexdigest(_dump(rows))


def _checksum_of_prompt(row: Row) -> str:
    return xxhash.xxh3_64_hexdigest(array("I", row.ids).tobytes())
