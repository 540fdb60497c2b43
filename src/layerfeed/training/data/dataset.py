"""The checked and tokenized rows of a user's training data."""

import contextlib
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import xxhash

from layerfeed.batch.jobs.input_files import InputFiles
from layerfeed.batch.jobs.tables.readers import reader_for
from layerfeed.common.errors import LayerfeedError, OptionError
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.models.traits import context_length
from layerfeed.training.data.encoder import Passage, RowEncoder, Tokens
from layerfeed.training.data.faults import Faults, Place
from layerfeed.training.data.rows import ChatRow, TrainingColumns, parse_row, without_nulls
from layerfeed.training.example import Example

_STORED = np.dtype("<i4")
_BATCH_CHARACTERS = 200_000
_SHORTEST_ROW = 2  # A token, and its target.
_MORE_ROOM = (
    "A lower rank, fewer target_modules, or a smaller host_memory or device_memory leaves more "
    "memory for the rows."
)


class Dataset:
    """Rows of tokens, which wait in a temporary file. It is for one thread at a time.

    `lengths` has the tokens of each row.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="layerfeed-")  # noqa: SIM115
        self._starts = array("q")
        self._lengths = array("q")
        self._digest = xxhash.xxh3_128()
        self.lengths: Sequence[int] = self._lengths

    @property
    def digest(self) -> str:
        """Tells these ids and targets from others. A date that the template adds does not count."""
        return self._digest.hexdigest()

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, number: int) -> Example:
        self._file.seek(self._starts[number])
        data = self._file.read(self._lengths[number] * _STORED.itemsize)
        stored = torch.from_numpy(np.frombuffer(data, _STORED).astype(np.int64))
        is_target = stored < 0
        return Example(torch.where(is_target, ~stored, stored), is_target)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # What a full disk did not take is no longer needed.
            self._file.close()

    def append(self, tokens: Tokens, undated: str | None) -> None:
        """Add a row, before any is read. A target is stored as the complement of its id."""
        data = np.where(tokens.is_target, ~tokens.ids, tokens.ids).astype(_STORED).tobytes()
        self._starts.append(self._file.tell())
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise LayerfeedError(
                f"Cannot keep the data's tokens in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or set TMPDIR to another folder."
            ) from None
        self._lengths.append(len(tokens.ids))
        self._digest.update(xxhash.xxh3_128_digest(data if undated is None else undated.encode()))


class _Limit(NamedTuple):
    tokens: int
    name: str
    cure: str


def read_dataset(
    files: InputFiles, model: StreamedModel, *, max_length: int | None, longest_that_fits: int
) -> Dataset:
    """Read, check and tokenize every row. If any is bad, the error names the first few."""
    if longest_that_fits < _SHORTEST_ROW:
        raise OptionError(
            f"No row fits in memory beside the weights and the adapter's state. {_MORE_ROOM}"
        )
    limits = _limits(max_length, context_length(model), longest_that_fits)
    with contextlib.ExitStack() as on_error:
        dataset = on_error.enter_context(Dataset())
        _Reading(files, model, limits).fill(dataset)
        on_error.pop_all()
    return dataset


def _limits(max_length: int | None, context: int | None, longest_that_fits: int) -> list[_Limit]:
    """The hardest to lift comes first."""
    limits = []
    if context is not None:
        cure = "Shorten or remove such rows, or use a model with a longer context."
        limits.append(_Limit(context, "the model's context", cure))
    cure = f"Shorten or remove such rows. {_MORE_ROOM}"
    limits.append(_Limit(longest_that_fits, "the most that fits in memory", cure))
    if max_length is not None:
        cure = "Shorten or remove such rows, or raise --max-length (max_length in Python)."
        limits.append(_Limit(max_length, "--max-length", cure))
    return limits


class _Reading:
    """One pass over the files."""

    def __init__(self, files: InputFiles, model: StreamedModel, limits: list[_Limit]) -> None:
        self._files = files
        self._limits = limits
        self._faults = Faults()
        self._place = Place(0, 0, "", "")
        self._encoder = RowEncoder(model, lambda message: self._faults.warn(self._place, message))
        self._longest_over: dict[_Limit, int] = {}

    def fill(self, dataset: Dataset) -> None:
        for batch in self._batches():
            tokenized = self._encoder.tokenize([passage for _, passage in batch])
            for (place, passage), tokens in zip(batch, tokenized, strict=True):
                try:
                    finished = self._encoder.finish(passage, tokens)
                    self._check_length(len(finished.ids))
                except OptionError as error:
                    self._faults.add(place, str(error))
                else:
                    dataset.append(finished, passage.undated)
        if self._faults.count:
            cures = [
                f"The longest row over {limit.name} has {longest:,} tokens. {limit.cure}"
                for limit, longest in self._longest_over.items()
            ]
            raise self._faults.error(len(dataset), cures)
        if not len(dataset):
            raise self._files.no_rows()

    def _check_length(self, length: int) -> None:
        for limit in self._limits:
            if length > limit.tokens:
                self._longest_over[limit] = max(length, self._longest_over.get(limit, 0))
                raise OptionError(
                    f"It has {length:,} tokens, and {limit.name} is {limit.tokens:,}."
                )

    def _batches(self) -> Iterator[list[tuple[Place, Passage]]]:
        batch = []
        size = 0
        for file_number, name in enumerate(self._files.names):
            for place, cells in self._rows(file_number, name):
                self._place = place
                passage = self._passage(cells)
                if passage is None:
                    continue
                batch.append((place, passage))
                size += len(passage.text)
                if size >= _BATCH_CHARACTERS:
                    yield batch
                    batch = []
                    size = 0
        yield batch

    def _rows(self, file_number: int, name: str | None) -> Iterator[tuple[Place, dict[str, Any]]]:
        label = self._files.label_of(name)

        def on_bad_line(number: int, fault: str) -> None:
            self._faults.add(Place(file_number, number, "line", label), fault)

        reader = reader_for(self._files, name, TrainingColumns(), on_bad_line)
        for chunk in reader.chunks():
            for number, cells in chunk.records:
                place = Place(file_number, number, reader.unit, label)
                yield place, cells if chunk.arrow is None else without_nulls(cells)

    def _passage(self, cells: dict[str, Any]) -> Passage | None:
        """The row as text, or None if it is bad."""
        row = None
        try:
            row = parse_row(cells)
            return self._encoder.write(row)
        except RecursionError:
            fault = "It is nested too deeply. Simplify it."
        except OptionError as error:
            fault = str(error)
        if isinstance(row, ChatRow):
            _ = self._encoder.turns  # A model that takes no chat at all is not the row's fault.
        self._faults.add(self._place, fault)
        return None
