"""Some rows of an embedding, read without the rest of it."""

from functools import partial
from itertools import pairwise

import torch

from layerfeed.weights.recipes.reading import read_now
from layerfeed.weights.recipes.rows import rows_of
from layerfeed.weights.state import WeightState

# A request costs about as much as this many bytes, so past some count it is cheaper to read all.
_BYTES_PER_REQUEST = 1 << 18
_FEW_ROWS = 256


def look_up(embedding: WeightState, ids: torch.Tensor) -> torch.Tensor:
    """The rows with these ids. Concurrent requests share one read. It needs the pipeline's turn."""
    provider = embedding.provider
    wanted, positions = ids.cpu().unique(return_inverse=True)
    _check_range(embedding, wanted)
    rows = provider.pipeline.scheduler.rendezvous(embedding, wanted, partial(_serve, embedding))
    if rows.is_cuda:  # Another request may have made them, on a stream that could reuse them.
        rows.record_stream(torch.cuda.current_stream(provider.device))
    return rows[positions.to(provider.device)]


def _check_range(embedding: WeightState, ascending: torch.Tensor) -> None:
    if not len(ascending):
        return
    count = len(embedding.recipe.meta)
    for row in (int(ascending[0]), int(ascending[-1])):
        if not 0 <= row < count:
            raise IndexError(
                f"index out of range in self: {embedding.name} has {count} rows, and the input "
                f"asks for row {row}"
            )


def _serve(embedding: WeightState, requests: list[torch.Tensor]) -> list[torch.Tensor]:
    """The rows that each of several requests wants, from one read."""
    if len(requests) == 1:
        return [_read_rows(embedding, requests[0])]
    wanted, positions = torch.cat(requests).unique(return_inverse=True)
    rows = _read_rows(embedding, wanted)
    shares = positions.split([len(request) for request in requests])
    return [rows[share.to(rows.device)] for share in shares]


def _read_rows(embedding: WeightState, wanted: torch.Tensor) -> torch.Tensor:
    """Read each run of rows by itself, past the queue, unless that takes too many requests."""
    provider = embedding.provider
    runs = _runs(wanted.tolist())
    most_runs = max(_FEW_ROWS, embedding.recipe.meta.nbytes // _BYTES_PER_REQUEST)
    if 0 < len(runs) <= most_runs and not embedding.will_be_resident:
        recipes = [rows_of(embedding.recipe, run.start, run.stop) for run in runs]
        possible = [recipe for recipe in recipes if recipe]
        if len(possible) == len(runs):
            return torch.cat(read_now(provider.pipeline.reader, possible)).to(provider.device)
    return _gather(embedding, wanted)


def _gather(embedding: WeightState, wanted: torch.Tensor) -> torch.Tensor:
    """Borrow each piece that holds some of the rows, and copy them out of it."""
    provider = embedding.provider
    meta = embedding.recipe.meta
    first_rows = [piece.row_slice.start for piece in embedding.pieces]
    edges = torch.tensor([*first_rows, len(meta)], dtype=wanted.dtype)
    bounds = pairwise(torch.searchsorted(wanted, edges).tolist())
    touched = [
        (piece, slice(start, stop))
        for piece, (start, stop) in zip(embedding.pieces, bounds, strict=True)
        if start < stop
    ]
    units = [piece.unit for piece, _ in touched if piece.unit]
    rows = torch.empty((len(wanted), meta.shape[1]), dtype=meta.dtype, device=provider.device)
    for number, (piece, some) in enumerate(touched):
        within = (wanted[some] - piece.row_slice.start).to(provider.device)
        rows[some] = provider.borrow(piece, one_off=units[number + 1 :])[within]
    return rows


def _runs(ascending: list[int]) -> list[range]:
    runs: list[range] = []
    for row in ascending:
        if runs and runs[-1].stop == row:
            runs[-1] = range(runs[-1].start, row + 1)
        else:
            runs.append(range(row, row + 1))
    return runs
