"""Checkpoints of any size as sparse files: nearly all zeros, and next to no disk used."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# The bytes of each dtype, in the order in which safetensors lays tensors out. Names break ties.
_WIDTHS = {"I64": 8, "F32": 4, "I32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "I8": 1, "U8": 1}


class Hollow(NamedTuple):
    """A tensor that starts with `data`, and is a hole from there on."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes = b""

    @property
    def size(self) -> int:
        return _WIDTHS[self.dtype] * math.prod(self.shape)


Tensors = dict[str, Hollow]


def write_hollow(
    folder: Path, config: Any, shapes: Mapping[str, tuple[int, ...]], shard_bytes: int = 5 * 10**9
) -> int:
    """Write bf16 tensors of these shapes, and return their total size."""
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    tensors = {name: Hollow("BF16", shape) for name, shape in shapes.items()}
    return write_shards(folder, split_by_size(tensors, shard_bytes))


def split_by_size(tensors: Tensors, shard_bytes: int) -> list[Tensors]:
    shards: list[Tensors] = [{}]
    used = 0
    for name, tensor in tensors.items():
        if used and used + tensor.size > shard_bytes:
            shards.append({})
            used = 0
        used += tensor.size
        shards[-1][name] = tensor
    return shards


def write_shards(folder: Path, shards: Sequence[Tensors]) -> int:
    """Write the files and their index, and return the tensors' total size."""
    shard_of, total = {}, 0
    for number, tensors in enumerate(shards, 1):
        shard = f"model-{number:05}-of-{len(shards):05}.safetensors"
        shard_of |= dict.fromkeys(tensors, shard)
        total += _write_file(folder / shard, tensors)
    index = {"metadata": {"total_size": total}, "weight_map": shard_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return total


def _write_file(path: Path, tensors: Tensors) -> int:
    rank = {dtype: number for number, dtype in enumerate(_WIDTHS)}
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in sorted(tensors, key=lambda name: (rank[tensors[name].dtype], name)):
        tensor = tensors[name]
        offsets = [end, end := end + tensor.size]
        table[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
    header = json.dumps(table, separators=(",", ":")).encode()
    header = header.ljust(-(-len(header) // 8) * 8)
    with path.open("wb") as file:
        start = file.write(len(header).to_bytes(8, "little") + header)
        for name, tensor in tensors.items():
            if tensor.data:
                file.seek(start + table[name]["data_offsets"][0])
                file.write(tensor.data)
        file.truncate(start + end)
    return end
