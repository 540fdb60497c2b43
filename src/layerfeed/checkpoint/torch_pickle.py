"""The tensor table of a `torch.save` file, read by ranges. Nothing that the pickle names is run."""

import asyncio
import io
import pickle
import struct
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from layerfeed.checkpoint.file_types import check_file_type
from layerfeed.checkpoint.tensors import TensorEntry, elements_spanned
from layerfeed.common.errors import CheckpointError, LayerfeedError
from layerfeed.storage.extents import Extent, read_bytes
from layerfeed.storage.protocol import FileInfo, Store

T = TypeVar("T")
MAX_TABLE_BYTES = 100_000_000
_BLOCK = 1 << 14
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_CURE = "Load it with transformers if you trust it, and save it again as safetensors."


class _Dtype(NamedTuple):
    name: str
    size: int


_STORAGE_TYPES = {
    "DoubleStorage": _Dtype("float64", 8),
    "FloatStorage": _Dtype("float32", 4),
    "HalfStorage": _Dtype("float16", 2),
    "BFloat16Storage": _Dtype("bfloat16", 2),
    "LongStorage": _Dtype("int64", 8),
    "IntStorage": _Dtype("int32", 4),
    "ShortStorage": _Dtype("int16", 2),
    "CharStorage": _Dtype("int8", 1),
    "ByteStorage": _Dtype("uint8", 1),
    "UntypedStorage": _Dtype("uint8", 1),
    "BoolStorage": _Dtype("bool", 1),
    "ComplexFloatStorage": _Dtype("complex64", 8),
    "uint16": _Dtype("uint16", 2),
    "uint32": _Dtype("uint32", 4),
    "uint64": _Dtype("uint64", 8),
}


class _Storage(NamedTuple):
    key: str
    dtype: _Dtype
    size: int


class _Tensor(NamedTuple):
    storage: _Storage
    dtype: _Dtype
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Table(dict[str, Any]):
    """Stands for OrderedDict, on which a state dict sets attributes."""


class _Unpickler(pickle.Unpickler):
    """Maps the few names that a state dict uses to plain records of ours."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *items: _Table(*items)
        if module in ("torch", "torch.storage") and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        if module == "torch" and name.startswith("float8_"):
            return _Dtype(name, 1)
        if module == "torch._utils":
            if name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
                return lambda storage, *layout: _Tensor(storage, storage.dtype, *layout[:3])
            if name == "_rebuild_tensor_v3":
                return lambda storage, *layout: _Tensor(storage, layout[5], *layout[:3])
            if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
                return lambda tensor, *_: tensor
        raise ValueError(f"its pickle asks to run {module}.{name}, which is refused")

    def persistent_load(self, pid: Any) -> _Storage:
        _, dtype, key, _, count, *view = pid
        if any(view):
            raise ValueError("it uses the storage views of torch 0.3")
        return self.storages.setdefault(key, _Storage(key, dtype, int(count) * dtype.size))


class _NotFetchedError(Exception):
    pass


class _SparseFile(io.RawIOBase):
    """Lets a blocking parser read a remote file: it is rerun with the bytes that it missed."""

    def __init__(self, store: Store, file: FileInfo) -> None:
        self._store, self._file = store, file
        self._parts: dict[int, bytearray] = {}
        self._position = 0

    async def parse(self, parser: Callable[[], T]) -> T:
        while True:
            try:
                self._position = 0
                return parser()
            except _NotFetchedError as missed:
                offset, size = missed.args
            fetched = sum(map(len, self._parts.values()))
            if fetched + size > MAX_TABLE_BYTES:
                raise ValueError("its tensor table is over the limit of 100 MB")
            size = min(max(size, fetched, _BLOCK), self._file.size - offset)
            self._parts[offset] = await read_bytes(self._store, self._file, offset, size)

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        if not (size := left if size is None or size < 0 else min(size, left)):
            return b""
        for offset, part in self._parts.items():
            if 0 <= (at := self._position - offset) <= len(part) - size:
                self._position += size
                return bytes(part[at : at + size])
        raise _NotFetchedError(self._position, size)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def seekable(self) -> bool:
        return True


async def read_torch_pickle(store: Store, file: FileInfo) -> dict[str, TensorEntry]:
    start = await read_bytes(store, file, 0, min(file.size, 256))
    check_file_type(file.name, start)
    try:
        if start.startswith(b"PK"):
            state, starts = await _read_zip(store, file)
        else:
            sparse = _SparseFile(store, file)
            state, starts = await sparse.parse(lambda: _read_legacy(sparse, file))
        tensors = {name: value for name, value in state.items() if isinstance(value, _Tensor)}
        return {str(name): _locate(tensor, file, starts) for name, tensor in tensors.items()}
    except LayerfeedError:
        raise
    except (zipfile.BadZipFile, EOFError):
        raise CheckpointError(f"{file.name} is truncated or damaged. Download it again.") from None
    except Exception as error:  # A damaged pickle can fail in any way.
        raise CheckpointError(f"{file.name} cannot be streamed: {error}. {_CURE}") from None


async def _read_zip(store: Store, file: FileInfo) -> tuple[Any, dict[str, int]]:
    sparse = _SparseFile(store, file)
    archive = await sparse.parse(lambda: zipfile.ZipFile(sparse))
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if any(info.compress_type != zipfile.ZIP_STORED for info in members.values()):
        raise ValueError("it was zipped again with compression")
    order = members.get("byteorder")
    if order and await sparse.parse(lambda: archive.read(order)) != b"little":
        raise ValueError("it is big-endian")
    unpickler = _Unpickler(
        io.BytesIO(await sparse.parse(lambda: archive.read(members["data.pkl"])))
    )
    state = unpickler.load()
    turn = asyncio.Semaphore(8)

    async def find_start(storage: _Storage) -> int:
        info = members[f"data/{storage.key}"]
        async with turn:  # The padding before the data is recorded only beside the data.
            header = await read_bytes(store, file, info.header_offset, 30)
        mark, name_size, padding = struct.unpack("<4s22xHH", header)
        if mark != b"PK\x03\x04" or info.file_size < storage.size:
            raise zipfile.BadZipFile
        return int(info.header_offset + 30 + name_size + padding)

    starts = await asyncio.gather(*map(find_start, unpickler.storages.values()))
    return state, dict(zip(unpickler.storages, starts, strict=True))


def _read_legacy(sparse: _SparseFile, file: FileInfo) -> tuple[Any, dict[str, int]]:
    """Before torch 1.6: five pickles, then each storage behind an 8-byte count."""
    if _Unpickler(sparse).load() != _LEGACY_MAGIC:
        raise ValueError("it was not written by torch.save")
    _Unpickler(sparse).load()
    if not _Unpickler(sparse).load()["little_endian"]:
        raise ValueError("it is big-endian")
    unpickler = _Unpickler(sparse)
    state = unpickler.load()
    keys = _Unpickler(sparse).load()
    starts, end = {}, sparse.tell()
    for key in keys:
        starts[key] = end + 8
        end += 8 + unpickler.storages[key].size
    if end != file.size:
        raise EOFError
    return state, starts


def _locate(tensor: _Tensor, file: FileInfo, starts: dict[str, int]) -> TensorEntry:
    shape, strides = tuple(tensor.shape), tuple(tensor.strides)
    if not all(type(n) is int and 0 <= n < 2**63 for n in (tensor.start, *shape, *strides)):
        raise ValueError("a tensor has an invalid layout")
    start = tensor.start * tensor.dtype.size
    size = elements_spanned(shape, strides) * tensor.dtype.size
    offset = starts[tensor.storage.key] + start
    if size and (start + size > tensor.storage.size or offset + size > file.size):
        raise ValueError("a tensor reaches outside its storage")
    return TensorEntry(Extent(file, offset, size), *tensor.dtype, shape, strides)
