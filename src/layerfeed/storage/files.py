"""Finding and reading the small files of a store."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from layerfeed.common.errors import (
    CheckpointError,
    DeniedOrMissingError,
    MissingFileError,
    StoreError,
)
from layerfeed.common.text import decode_json
from layerfeed.storage.extents import read_bytes
from layerfeed.storage.file_types import check_file_type
from layerfeed.storage.protocol import FileInfo, Store

T = TypeVar("T")
JOURNAL = "layerfeed-unfinished.json"
MAX_JSON_BYTES = 200_000_000
_FILES_AT_ONCE = 16


async def for_each(names: Iterable[str], call: Callable[[str], Awaitable[T]]) -> list[T]:
    turn = asyncio.Semaphore(_FILES_AT_ONCE)

    async def in_turn(name: str) -> T:
        async with turn:
            return await call(name)

    tasks = [asyncio.create_task(in_turn(name)) for name in names]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def stat_if_present(store: Store, name: str) -> FileInfo | None:
    try:
        return await store.stat(name)
    except MissingFileError:
        return None
    except DeniedOrMissingError:
        await store.stat("config.json")  # If the credentials are at fault, this fails too.
        return None


async def list_if_possible(store: Store) -> list[str] | None:
    try:
        return await store.list()
    except (NotImplementedError, StoreError):
        return None


def check_relative(name: object, named_by: str) -> str:
    """A checkpoint may name files in its own folder only."""
    if isinstance(name, str) and name.isprintable():
        parts = name.replace("\\", "/").split("/")
        if parts[0] and ".." not in parts and not parts[0].endswith(":") and name[1:2] != ":":
            return "/".join(part for part in parts if part not in ("", "."))
    raise CheckpointError(
        f"{named_by} names the file {str(name)[:200]!r}, which is outside the checkpoint's folder. "
        "Correct it, or get the checkpoint from a source that you trust."
    )


async def read_json(store: Store, file: FileInfo) -> dict[str, Any]:
    """The object in a JSON file."""
    _, content = await _read_json(store, file)
    return content


async def read_json_text(store: Store, file: FileInfo) -> str:
    """The text of a file, once it is known to hold a JSON object."""
    text, _ = await _read_json(store, file)
    return text


async def _read_json(store: Store, file: FileInfo) -> tuple[str, dict[str, Any]]:
    if file.size > MAX_JSON_BYTES:
        raise CheckpointError(
            f"{file.name} has {file.size} bytes, over the limit of 200 MB. Check that it is the "
            "right file."
        )
    data = await read_bytes(store, file, 0, file.size)
    check_file_type(file.name, data[:256])
    try:
        text = decode_json(data)
        content = json.loads(text)
        if not isinstance(content, dict):
            raise ValueError("it is not an object")
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{file.name} is not valid JSON: {error}. Correct it or download it again."
        ) from None
    return text, content


def weight_file_names(
    config: dict[str, Any], variant: str | None, use_safetensors: bool | None
) -> list[str]:
    """In the order in which transformers looks for them."""
    if explicit := config.get("transformers_weights"):
        return [check_relative(explicit, "config.json")]
    mark = f".{variant}" if variant else ""
    safe = [f"model{mark}.safetensors", f"model.safetensors.index{mark}.json"]
    pickled = [f"pytorch_model{mark}.bin", f"pytorch_model.bin.index{mark}.json"]
    return {True: safe, False: pickled, None: safe + pickled}[use_safetensors]
