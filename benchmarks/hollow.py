"""Checkpoints of any size as sparse files: all zeros, and no disk used."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def write_hollow(
    folder: Path, config: Any, shapes: Mapping[str, tuple[int, ...]], shard_bytes: int = 5 * 10**9
) -> int:
    """Write bf16 tensors of these shapes, and return their total size."""
    sizes = {name: 2 * math.prod(shape) for name, shape in shapes.items()}
    shard_of, number, used = {}, 0, 0
    shards: dict[str, list[str]] = {}
    for name, size in sizes.items():
        if used and used + size > shard_bytes:
            number, used = number + 1, 0
        used += size
        shard_of[name] = f"model-{number:05}.safetensors"
        shards.setdefault(shard_of[name], []).append(name)

    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    index = {"metadata": {}, "weight_map": shard_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for shard, names in shards.items():
        table, end = {}, 0
        for name in sorted(names):
            offsets = [end, end := end + sizes[name]]
            table[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": offsets}
        header = json.dumps(table).encode()
        header = header.ljust(-(-len(header) // 8) * 8)
        with (folder / shard).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + end)
    return sum(sizes.values())
