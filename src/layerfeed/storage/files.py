"""Finding files in a store that may lack them, or may not be able to list them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol, TypeVar, runtime_checkable

from layerfeed.common.errors import (
    CheckpointError,
    DeniedOrMissingError,
    MissingFileError,
    StoreError,
)
from layerfeed.storage.protocol import FileInfo, Store

Item = TypeVar("Item")
T = TypeVar("T")
_FILES_AT_ONCE = 16


async def for_each(
    items: Iterable[Item], call: Callable[[Item], Awaitable[T]], at_once: int = _FILES_AT_ONCE
) -> list[T]:
    """Await `call` for each item, several at once, and return the results in order.

    The first error cancels the calls that are left.
    """
    slots = asyncio.Semaphore(at_once)

    async def call_in_a_slot(item: Item) -> T:
        async with slots:
            return await call(item)

    tasks = [asyncio.create_task(call_in_a_slot(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def stat_if_present(store: Store, name: str) -> FileInfo | None:
    """Describe a file, or return None if the store has none of that name."""
    try:
        return await store.stat(name)
    except MissingFileError:
        return None
    except DeniedOrMissingError:
        await store.stat("config.json")  # If the credentials are at fault, this fails too.
        return None


@runtime_checkable
class ListsFolders(Protocol):
    """A store that can list one folder without walking all those below it."""

    async def list_folder(self, folder: str) -> list[str]:
        """Name the files directly in a folder as `list` names them. The top folder is ""."""


async def list_folder(store: Store, folder: str) -> list[str]:
    """Name the files directly in a folder, at the least cost that the store allows."""
    if isinstance(store, ListsFolders):
        return await store.list_folder(folder)
    return [name for name in await store.list() if name.rpartition("/")[0] == folder]


async def list_folder_if_possible(store: Store, folder: str = "") -> list[str] | None:
    """Name the files directly in a folder, or return None if that fails for any reason."""
    try:
        return await list_folder(store, folder)
    except (NotImplementedError, StoreError):
        return None


async def list_if_possible(store: Store) -> list[str] | None:
    """Name the store's files, or return None if that fails for any reason."""
    try:
        return await store.list()
    except (NotImplementedError, StoreError):
        return None


def check_relative(name: object, named_by: str) -> str:
    """Return a file name that a checkpoint gave, in the form that stores take.

    It raises if the name could lead outside the checkpoint's own folder, on any system.
    """
    if isinstance(name, str) and name.isprintable():
        steps = name.replace("\\", "/").split("/")
        is_absolute = not steps[0]
        has_scheme_or_drive = steps[0].endswith(":") or name[1:2] == ":"
        if not (is_absolute or has_scheme_or_drive or ".." in steps):
            return "/".join(step for step in steps if step not in ("", "."))
    raise CheckpointError(
        f"{named_by} names the file {str(name)[:200]!r}, which is outside the checkpoint's folder. "
        "Correct it, or get the checkpoint from a source that you trust."
    )
