"""Moving a parked call's activations off a full device."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType

import torch

from layerfeed.models.recipes import leaves

_SMALLEST = 1 << 20


@contextlib.contextmanager
def spilled(device: torch.device, kept: Callable[[], set[int]]) -> Iterator[None]:
    """The storages of the model code's local variables wait in host memory.

    They keep their identity, so views of them stay valid. `kept` are addresses to leave alone.
    """
    moved: list[tuple[torch.UntypedStorage, torch.Tensor]] = []
    try:
        for storage in _storages_in_frames(sys._getframe(), device, kept()):
            moved.append((storage, _as_bytes(storage).to("cpu", copy=True)))
            storage.resize_(0)
        yield
    finally:
        for storage, copy in moved:
            storage.resize_(len(copy))
            _as_bytes(storage).copy_(copy)


def _storages_in_frames(
    frame: FrameType | None, device: torch.device, kept: set[int]
) -> list[torch.UntypedStorage]:
    found: dict[int, torch.UntypedStorage] = {}
    while frame:
        # Only our own frames can point into the ring.
        if not frame.f_globals.get("__name__", "").startswith("layerfeed."):
            for tensor in leaves(list(frame.f_locals.values()), torch.Tensor):
                if (
                    type(tensor) is torch.Tensor
                    and tensor.device == device
                    and not tensor.is_sparse
                ):
                    storage = tensor.untyped_storage()
                    if storage.nbytes() >= _SMALLEST and storage.resizable():
                        found[storage.data_ptr()] = storage
        frame = frame.f_back
    return [storage for address, storage in found.items() if address not in kept]


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
