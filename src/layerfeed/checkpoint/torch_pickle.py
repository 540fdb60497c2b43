"""The tensors of a `torch.save` file, found by ranges. Nothing that the pickle names is run."""

import io
import pickle
import struct
import zipfile
from typing import Any, NamedTuple

from layerfeed.checkpoint.file_types import BYTES_TO_RECOGNISE, check_file_type
from layerfeed.checkpoint.sparse_file import SparseFile
from layerfeed.checkpoint.tensors import TensorEntry, elements_spanned
from layerfeed.common.errors import CheckpointError, LayerfeedError
from layerfeed.storage.extents import Extent, read_bytes
from layerfeed.storage.files import for_each
from layerfeed.storage.protocol import FileInfo, Store

_ZIP_HEADER = struct.Struct("<4s22xHH")  # Its mark, and the sizes of its name and padding.
_HEADERS_AT_ONCE = 8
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


class _StateDict(dict[str, Any]):
    """Stands for OrderedDict, on which a state dict sets attributes."""


class _Unpickler(pickle.Unpickler):
    """Maps the few names that a state dict uses to plain records of ours."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *items: _StateDict(*items)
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


async def read_torch_pickle(store: Store, file: FileInfo) -> dict[str, TensorEntry]:
    """Find the tensors in a file of either format, the zip archive or the one before it."""
    start = await read_bytes(store, file, 0, min(file.size, BYTES_TO_RECOGNISE))
    check_file_type(file.name, start)
    try:
        if start.startswith(b"PK"):
            state, starts = await _read_zip(store, file)
        else:
            sparse = SparseFile(store, file)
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
    """Return the state dict, and where each storage begins in the file."""
    sparse = SparseFile(store, file)
    archive = await sparse.parse(lambda: zipfile.ZipFile(sparse))
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if any(info.compress_type != zipfile.ZIP_STORED for info in members.values()):
        raise ValueError("it was zipped again with compression")
    order = members.get("byteorder")
    if order and await sparse.parse(lambda: archive.read(order)) != b"little":
        raise ValueError("it is big-endian")
    pickled = await sparse.parse(lambda: archive.read(members["data.pkl"]))
    unpickler = _Unpickler(io.BytesIO(pickled))
    state = unpickler.load()

    async def find_start(storage: _Storage) -> int:
        info = members[f"data/{storage.key}"]
        # The padding before the data is recorded only beside the data.
        header = await read_bytes(store, file, info.header_offset, _ZIP_HEADER.size)
        mark, name_size, padding = _ZIP_HEADER.unpack(header)
        if mark != b"PK\x03\x04" or info.file_size < storage.size:
            raise zipfile.BadZipFile
        return int(info.header_offset + _ZIP_HEADER.size + name_size + padding)

    starts = await for_each(unpickler.storages.values(), find_start, _HEADERS_AT_ONCE)
    return state, dict(zip(unpickler.storages, starts, strict=True))


def _read_legacy(sparse: SparseFile, file: FileInfo) -> tuple[Any, dict[str, int]]:
    """Return the state dict, and where each storage begins, in the format before torch 1.6.

    It has five pickles, and then each storage behind a count of 8 bytes.
    """
    if _Unpickler(sparse).load() != _LEGACY_MAGIC:
        raise ValueError("it was not written by torch.save")
    _Unpickler(sparse).load()  # The version of the format.
    if not _Unpickler(sparse).load()["little_endian"]:
        raise ValueError("it is big-endian")
    unpickler = _Unpickler(sparse)
    state = unpickler.load()
    keys = _Unpickler(sparse).load()
    starts = {}
    end = sparse.tell()
    for key in keys:
        starts[key] = end + 8
        end += 8 + unpickler.storages[key].size
    if end != file.size:
        raise EOFError
    return state, starts


def _locate(tensor: _Tensor, file: FileInfo, starts: dict[str, int]) -> TensorEntry:
    """Work out which bytes of the file a tensor spans, and check that its storage has them."""
    shape = tuple(tensor.shape)
    strides = tuple(tensor.strides)
    if not all(type(n) is int and 0 <= n < 2**63 for n in (tensor.start, *shape, *strides)):
        raise ValueError("a tensor has an invalid layout")
    start = tensor.start * tensor.dtype.size
    size = elements_spanned(shape, strides) * tensor.dtype.size
    offset = starts[tensor.storage.key] + start
    if size and (start + size > tensor.storage.size or offset + size > file.size):
        raise ValueError("a tensor reaches outside its storage")
    return TensorEntry(Extent(file, offset, size), *tensor.dtype, shape, strides)
