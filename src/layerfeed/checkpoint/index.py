"""Finding a checkpoint's files, by `stat` alone, and the tensors in them."""

from dataclasses import dataclass
from typing import Any

from layerfeed.checkpoint.file_names import ADAPTER_CONFIG, JOURNAL
from layerfeed.checkpoint.json_files import read_json
from layerfeed.checkpoint.layouts import explain_layout
from layerfeed.checkpoint.safetensors import read_safetensors
from layerfeed.checkpoint.tensors import TensorEntry
from layerfeed.checkpoint.torch_pickle import read_torch_pickle
from layerfeed.common.errors import (
    CheckpointError,
    DeniedOrMissingError,
    MissingFileError,
    StoreError,
)
from layerfeed.storage.files import check_relative, for_each, list_if_possible, stat_if_present
from layerfeed.storage.protocol import FileInfo, Store

MAX_TENSORS = 2_000_000


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's tensors by name, and the weight files and index that they were found in.

    `absent` maps tensors to shards that are missing, which matters only if the model needs them.
    So does `lost`, which has those that the index names and their shard does not hold.
    """

    tensors: dict[str, TensorEntry]
    absent: dict[str, str]
    files: list[FileInfo]
    lost: frozenset[str] = frozenset()


async def read_config(store: Store, label: str) -> dict[str, Any]:
    """Read config.json. If there is none, the error says what the folder holds instead."""
    try:
        return await read_json(store, await store.stat("config.json"))
    except MissingFileError as error:
        raise await _explain_absence(store, label, "config.json", str(error)) from None


async def read_checkpoint(store: Store, label: str, candidates: list[str]) -> Checkpoint:
    """Find the tensors in the first of `candidates` that exists: a weight file or an index."""
    file = await _first_present(store, label, candidates)
    if file.name.endswith(".json"):
        return await _read_shards(store, file)
    tensors = await _read_header(store, file)
    _check_count(len(tensors), file.name)
    return Checkpoint(tensors, absent={}, files=[file])


async def _first_present(store: Store, label: str, candidates: list[str]) -> FileInfo:
    denied = None
    for name in candidates:
        try:
            return await store.stat(name)
        except MissingFileError:
            pass
        except DeniedOrMissingError as error:
            denied = denied or error
    if denied:
        raise denied
    raise await _explain_absence(store, label, "weights", f"Looked for {', '.join(candidates)}.")


async def _read_shards(store: Store, index: FileInfo) -> Checkpoint:
    """Read the header of each shard that an index names, and note the shards that are missing."""
    shard_of = _read_weight_map(await read_json(store, index), index.name)
    shards = sorted(set(shard_of.values()))
    files = [index]
    headers: dict[str, dict[str, TensorEntry]] = {}
    tensor_count = 0

    async def read_shard(shard: str) -> None:
        nonlocal tensor_count
        if file := await stat_if_present(store, shard):
            headers[shard] = await _read_header(store, file)
            files.append(file)
            tensor_count += len(headers[shard])
            _check_count(tensor_count, index.name)

    await for_each(shards, read_shard)
    tensors: dict[str, TensorEntry] = {}
    for shard in sorted(headers):
        tensors.update(headers[shard])
    absent = {name: shard for name, shard in shard_of.items() if shard not in headers}
    lost = frozenset(shard_of.keys() - tensors.keys() - absent.keys())
    return Checkpoint(tensors, absent, sorted(files, key=lambda file: file.name), lost)


def _read_weight_map(index: dict[str, Any], index_name: str) -> dict[str, str]:
    """The shard of each tensor, with the shards' names checked."""
    shard_of = index.get("weight_map")
    if not isinstance(shard_of, dict) or set(map(type, shard_of.values())) != {str}:
        raise CheckpointError(f'{index_name} has no valid "weight_map". Download it again.')
    _check_count(len(shard_of), index_name)
    checked = {shard: check_relative(shard, index_name) for shard in set(shard_of.values())}
    return {name: checked[shard] for name, shard in shard_of.items()}


def _check_count(count: int, name: str) -> None:
    if count > MAX_TENSORS:
        raise CheckpointError(
            f"{name} has more tensors than the limit of {MAX_TENSORS:,}. "
            "Check that it is the right file."
        )


async def _read_header(store: Store, file: FileInfo) -> dict[str, TensorEntry]:
    if file.name.endswith(".safetensors"):
        return await read_safetensors(store, file)
    return await read_torch_pickle(store, file)


async def _exists(store: Store, name: str) -> bool:
    try:
        return bool(await store.stat(name))
    except StoreError:
        return False


async def _explain_absence(store: Store, label: str, what: str, detail: str) -> CheckpointError:
    """The error for a missing config or missing weights, with a cure to suit what is there."""
    names = await list_if_possible(store) or []
    if await _exists(store, JOURNAL):
        return CheckpointError(
            f"{label} is an unfinished copy. Run the same `layerfeed pack` or `layerfeed quantize` "
            "command to complete it."
        )
    if await _exists(store, ADAPTER_CONFIG):
        return CheckpointError(
            f"{label} has a PEFT adapter's config, but no {what}. {detail} "
            "Give the base model, or restore the adapter's files."
        )
    return CheckpointError(f"{label} has no {what}. {detail} {explain_layout(names)}")
