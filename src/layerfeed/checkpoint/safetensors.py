"""The header of a safetensors file. The reference library can only open whole local files."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

from layerfeed.checkpoint.file_types import BYTES_TO_RECOGNISE, check_file_type
from layerfeed.checkpoint.tensors import TensorEntry
from layerfeed.common.errors import CheckpointError
from layerfeed.storage.extents import Extent, read_bytes
from layerfeed.storage.protocol import FileInfo, Store

MAX_HEADER_BYTES = 100_000_000
# torch's name and the bits of an element. torch has no type for the F6 pair.
_DTYPES = {
    "BOOL": ("bool", 8),
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F4": ("float4_e2m1fn_x2", 4),
    "F6_E2M3": ("F6_E2M3", 6),
    "F6_E3M2": ("F6_E3M2", 6),
}
_DTYPE_CODES = {name: code for code, (name, _) in _DTYPES.items()}
ALIGNMENT = 8


def make_header(
    tensors: Iterable[tuple[str, str, Sequence[int], int]], metadata: Mapping[str, str]
) -> bytes:
    """The start of a file, from each tensor's name, torch dtype, shape and bytes, in order."""
    table: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name, dtype, shape, size in tensors:
        code = _DTYPE_CODES[dtype.removeprefix("torch.")]
        table[name] = {"dtype": code, "shape": shape, "data_offsets": [start, start + size]}
        start += size
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


async def read_safetensors(store: Store, file: FileInfo) -> dict[str, TensorEntry]:
    """Find the tensors in a file: a length of 8 bytes, that much JSON, and then their data."""
    start = await read_bytes(store, file, 0, min(file.size, BYTES_TO_RECOGNISE))
    length = int.from_bytes(start[:8], "little")
    data_start = 8 + length
    try:
        if length > MAX_HEADER_BYTES or data_start > file.size:
            check_file_type(file.name, start)
            if length > MAX_HEADER_BYTES:
                raise ValueError(f"its header claims {length} bytes, over the limit of 100 MB")
            raise ValueError("it is truncated inside its header")
        if bytes(start[8:]).lstrip()[:1] not in (b"{", b""):
            raise ValueError("its header is not JSON")
        rest = await read_bytes(store, file, len(start), max(0, data_start - len(start)))
        text = (start[8:data_start] + rest).decode()
        return _parse(_load_strictly(text), file, data_start)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{file.name} is not a valid safetensors file: {error}. Download or save it again."
        ) from None


def _load_strictly(text: str) -> object:
    """Parse the header's JSON, and refuse what Python admits but the reference library does not."""
    # Each check that costs time runs only if the text gives cause.
    parse_int = _parse_int if "-0" in text else int
    header = json.loads(
        text, object_pairs_hook=_unique, parse_constant=_refuse_constant, parse_int=parse_int
    )
    if "\\u" in text:
        json.dumps(header, ensure_ascii=False).encode()  # Fails on a lone surrogate.
    return header


def _parse_int(digits: str) -> int:
    """Read "-0" as negative, so that it is refused as a size or an offset."""
    return -1 if digits == "-0" else int(digits)


def _refuse_constant(word: str) -> None:
    raise ValueError(f"its header holds {word}")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise ValueError("its header has a duplicate key")
    return members


def _parse(header: object, file: FileInfo, data_start: int) -> dict[str, TensorEntry]:
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    metadata = header.pop("__metadata__", None)
    if metadata is not None and not _is_strings(metadata):
        raise ValueError("its __metadata__ is not a table of strings")
    entries = {name: _parse_entry(name, about, file, data_start) for name, about in header.items()}
    _check_coverage(entries, file, data_start)
    return entries


def _check_coverage(entries: dict[str, TensorEntry], file: FileInfo, data_start: int) -> None:
    """Raise unless the tensors fill the rest of the file, with no gap and no overlap."""
    extents = {name: entry.extent for name, entry in entries.items()}
    end = data_start
    for name, extent in sorted(extents.items(), key=lambda item: (item[1].offset, item[1].size)):
        if extent.offset != end:
            fault = "overlap another tensor" if extent.offset < end else "leave a gap"
            raise ValueError(f"the offsets of {name} {fault}")
        end += extent.size
    if end > file.size:
        raise ValueError(f"it is truncated: it has {file.size} bytes, and its header needs {end}")
    if end < file.size:
        raise ValueError(f"it has {file.size - end} bytes after its last tensor")


def _is_strings(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(each, str) for each in value.values())


def _is_counts(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 2**63 for n in value)


def _parse_entry(name: str, about: object, file: FileInfo, data_start: int) -> TensorEntry:
    fields = about if isinstance(about, dict) else {}
    shape = fields.get("shape")
    offsets = fields.get("data_offsets")
    kind = fields.get("dtype")
    if not (_is_counts(shape) and _is_counts(offsets)):
        raise ValueError(f"{name} has no valid shape and offsets")
    if not isinstance(kind, str) or kind not in _DTYPES:
        raise ValueError(f"{name} has the unknown dtype {str(kind)[:20]!r}")
    dtype, element_bits = _DTYPES[kind]
    bits = element_bits
    for size in shape:
        bits *= size
        if bits >= 2**64:
            raise ValueError(f"the shape of {name} is out of range")
    if len(offsets) != 2 or (offsets[1] - offsets[0]) * 8 != bits:
        raise ValueError(f"the offsets of {name} do not match its shape")
    if kind == "F4":  # torch counts pairs.
        if shape[-1] % 2:
            raise ValueError(f"{name} has an odd number of 4-bit columns")
        shape[-1] //= 2
    extent = Extent(file, data_start + offsets[0], bits // 8)
    return TensorEntry(extent, dtype, max(1, element_bits // 8), tuple(shape))
