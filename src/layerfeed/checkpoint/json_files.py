"""Reading a checkpoint's JSON files, with a clear error for one that is damaged."""

import json
from typing import Any

from layerfeed.checkpoint.file_types import check_file_type
from layerfeed.common.errors import CheckpointError
from layerfeed.storage.extents import read_bytes
from layerfeed.storage.protocol import FileInfo, Store

MAX_JSON_BYTES = 200_000_000


async def read_json(store: Store, file: FileInfo) -> dict[str, Any]:
    """The object in a JSON file."""
    if file.size > MAX_JSON_BYTES:
        raise CheckpointError(
            f"{file.name} has {file.size} bytes, over the limit of 200 MB. Check that it is the "
            "right file."
        )
    data = await read_bytes(store, file, 0, file.size)
    check_file_type(file.name, data)
    try:
        content = json.loads(data)
        if not isinstance(content, dict):
            raise ValueError("it is not an object")
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{file.name} is not valid JSON: {error}. Correct it or download it again."
        ) from None
    return content
