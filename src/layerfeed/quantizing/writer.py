"""Streaming the source's tensors through a format and into shards."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import CheckpointError
from layerfeed.common.sizes import round_up
from layerfeed.quantizing.formats.interface import ROW_GRANULE, Pieces
from layerfeed.quantizing.movement import Movement
from layerfeed.quantizing.parallel import in_parallel
from layerfeed.quantizing.plan import CopyPlan
from layerfeed.quantizing.reading import Arrived, read_in_order
from layerfeed.quantizing.record import Receipt, digest_of
from layerfeed.quantizing.shards import Shard
from layerfeed.quantizing.tasks import SLICE_BYTES, Task
from layerfeed.storage.destination import Destination


class _Converted(NamedTuple):
    encoded: list[Pieces]
    movement: Movement


def write_shards(
    source: Source,
    plan: CopyPlan,
    shards: list[Shard],
    dest: Destination,
    advance: Callable[[int], object],
) -> dict[str, Receipt]:
    """Write these shards and their receipts. Reading runs on from one shard into the next."""
    tasks = [task for shard in shards for task in shard.tasks]
    recipes = (each for task in tasks for each in task.slices)
    owners = (task for task in tasks for _ in task.slices)
    receipts = {}
    with ExitStack() as cleanup:
        arrivals = cleanup.enter_context(closing(read_in_order(source, recipes, advance)))
        calls = (
            (partial(_convert, plan, task, arrived), arrived.recipe.meta.nbytes)
            for task, arrived in zip(owners, arrivals, strict=True)
        )
        results = cleanup.enter_context(closing(in_parallel(calls)))
        for shard in shards:
            movement = Movement()
            pieces = (
                each for task in shard.tasks for each in _pieces_of(task, results, plan, movement)
            )
            dest.write(shard.name, shard.content(pieces), shard.size)
            receipt = Receipt(size=shard.size, header=digest_of(shard.header), movement=movement)
            receipt.write(dest, shard.name)
            receipts[shard.name] = receipt
    return receipts


def is_written(shard: Shard, receipt: Receipt, dest: Destination) -> bool:
    """Whether an earlier run wrote this shard. It may have laid the tensors out otherwise."""
    return dest.sizes.get(shard.name) == shard.size and receipt.header == digest_of(shard.header)


def _convert(plan: CopyPlan, task: Task, arrived: Arrived) -> list[_Converted]:
    """What becomes of one slice of a task, for each of its modules. It runs in a worker."""
    value = arrived.value()
    if not task.modules:
        return [_Converted([{task.name: value.contiguous()}], Movement())]
    matrix = value.reshape(value.shape[-2:])
    matrix = matrix.T if task.is_transposed else matrix
    step = round_up(max(1, SLICE_BYTES // (matrix.shape[1] * matrix.itemsize)), ROW_GRANULE)
    encode = plan.selection.format.encode
    converted = []
    for share in matrix.chunk(len(task.modules)):
        movement = Movement()
        runs = torch.split(share, step)
        encoded = [encode(rows.contiguous(), plan.dtype, movement.compare) for rows in runs]
        if not movement.is_finite:
            raise CheckpointError(
                f"{task.name} holds values that are infinite, not numbers, or too large for the "
                "format. Check the source with `layerfeed verify`, or download it again."
            )
        converted.append(_Converted(encoded, movement))
    return converted


def _pieces_of(
    task: Task, results: Iterator[list[_Converted]], plan: CopyPlan, movement: Movement
) -> Iterator[tuple[str, Tensor]]:
    """The pieces of the tensors that a task writes. It takes its own share of the `results`."""
    own_results = itertools.islice(results, len(task.slices))
    all_converted: list[Iterable[_Converted]]
    if len(task.modules) > 1:  # It has only one slice.
        all_converted = [[converted] for converted in next(own_results)]
    else:
        all_converted = [(converted for (converted,) in own_results)]
    if not task.modules:
        for pieces in _encoded_in(all_converted[0], Movement()):
            yield from pieces.items()
        return
    for (module, shape), converted in zip(task.matrices(), all_converted, strict=True):
        own = Movement()
        encoded = _encoded_in(converted, own)
        for ending, piece in plan.selection.format.assemble(encoded, shape, plan.dtype):
            yield f"{module}.{ending}", piece
        movement.add_matrix(module, own)


def _encoded_in(all_converted: Iterable[_Converted], movement: Movement) -> Iterator[Pieces]:
    for converted in all_converted:
        movement.add(converted.movement)
        yield from converted.encoded
