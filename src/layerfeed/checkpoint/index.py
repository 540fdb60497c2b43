"""Finding a checkpoint's files, by `stat` alone, and the tensors in them."""

from dataclasses import dataclass
from typing import Any

from layerfeed.checkpoint.file_names import JOURNAL
from layerfeed.checkpoint.json_files import read_json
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
    """`absent` maps tensors to the shards that are missing. They matter only if they are needed."""

    tensors: dict[str, TensorEntry]
    absent: dict[str, str]
    files: list[FileInfo]


async def read_config(store: Store, label: str) -> dict[str, Any]:
    try:
        return await read_json(store, await store.stat("config.json"))
    except MissingFileError as error:
        raise await _explain_absence(store, label, "config.json", str(error)) from None


async def read_checkpoint(store: Store, label: str, candidates: list[str]) -> Checkpoint:
    denied = None
    for name in candidates:
        try:
            file = await store.stat(name)
            break
        except MissingFileError:
            pass
        except DeniedOrMissingError as error:
            denied = denied or error
    else:
        raise denied or await _explain_absence(
            store, label, "weights", f"Looked for {', '.join(candidates)}."
        )
    if not name.endswith(".json"):
        tensors = await _read_table(store, file)
        _check_count(len(tensors), name)
        return Checkpoint(tensors, {}, [file])

    tensors_in_all, files = 0, [file]

    async def read_shard(shard: str) -> dict[str, TensorEntry] | None:
        nonlocal tensors_in_all
        if not (info := await stat_if_present(store, shard)):
            return None
        table = await _read_table(store, info)
        files.append(info)
        _check_count(tensors_in_all := tensors_in_all + len(table), name)
        return table

    shard_of = _read_weight_map(await read_json(store, file), name)
    shards = sorted(set(shard_of.values()))
    tables = dict(zip(shards, await for_each(shards, read_shard), strict=True))
    return Checkpoint(
        {key: entry for table in tables.values() for key, entry in (table or {}).items()},
        {key: shard for key, shard in shard_of.items() if tables[shard] is None},
        sorted(files, key=lambda info: info.name),
    )


def _read_weight_map(index: dict[str, Any], index_name: str) -> dict[str, str]:
    shard_of = index.get("weight_map")
    if not (isinstance(shard_of, dict) and shard_of) or {*map(type, shard_of.values())} != {str}:
        raise CheckpointError(f'{index_name} has no valid "weight_map". Download it again.')
    _check_count(len(shard_of), index_name)
    checked = {shard: check_relative(shard, index_name) for shard in set(shard_of.values())}
    return {key: checked[shard] for key, shard in shard_of.items()}


def _check_count(count: int, name: str) -> None:
    if count > MAX_TENSORS:
        raise CheckpointError(
            f"{name} has more tensors than the limit of {MAX_TENSORS:,}. "
            "Check that it is the right file."
        )


async def _read_table(store: Store, file: FileInfo) -> dict[str, TensorEntry]:
    if file.name.endswith(".safetensors"):
        return await read_safetensors(store, file)
    return await read_torch_pickle(store, file)


async def _exists(store: Store, name: str) -> bool:
    try:
        return bool(await store.stat(name))
    except StoreError:
        return False


async def _explain_absence(store: Store, label: str, what: str, detail: str) -> CheckpointError:
    names = await list_if_possible(store) or []
    if await _exists(store, JOURNAL):
        return CheckpointError(
            f"{label} is an unfinished copy. Run the same `layerfeed pack` command to complete it."
        )
    if await _exists(store, "adapter_config.json"):
        return CheckpointError(
            f"{label} has a PEFT adapter's config, but no {what}. {detail} "
            "Give the base model, or restore the adapter's files."
        )
    if any(name.lower().endswith(".gguf") for name in names):
        return CheckpointError(
            f"{label} holds GGUF files, which cannot be streamed. Run them with llama.cpp, or "
            "give the model's safetensors checkpoint."
        )
    folders = sorted(name.rpartition("/")[0] for name in names if name.endswith("/config.json"))
    cure = "Give the folder that `save_pretrained` wrote."
    if folders:
        cure = f"Try subfolder={folders[0]!r}."
    elif any(name.endswith(".safetensors") for name in names) and what == "weights":
        cure = "Restore the index file that belongs to the shards, or pass variant=."
    return CheckpointError(f"{label} has no {what}. {detail} {cure}")
