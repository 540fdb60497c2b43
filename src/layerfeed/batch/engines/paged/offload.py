"""Layers of the cache that live in pinned host memory, and visit the device once in each pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from layerfeed.batch.engines.paged.pinned import PinnedTensors, as_bytes
from layerfeed.pipeline.devices.interface import Device, Event


class _Visit(NamedTuple):
    """A layer's copy on the device, which is there after `arrival`."""

    layer: int
    tensors: list[Tensor]
    arrival: Event


class _Return(NamedTuple):
    """New states on their way to the host. `sent` must stay on the device until `arrival`."""

    layer: int
    slots: Tensor
    sent: list[Tensor]
    received: list[Tensor]
    arrival: Event


class HostLayers:
    """While one layer is in use the next is on its way. Only new tokens are copied back.

    All calls of a pass must be done with a layer before any opens the next.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._layers: dict[int, PinnedTensors] = {}
        self._capacity = 0
        self._filled = 0  # The slots that earlier passes may have written.
        self._used = 0
        self._open: _Visit | None = None
        self._written: list[Tensor] = []
        self._next: _Visit | None = None
        self._return: _Return | None = None
        self._inbox: PinnedTensors | None = None

    def resize(self, capacity: int, filled: int) -> None:
        self._capacity, self._filled = capacity, filled
        for layer, smaller in self._layers.items():
            larger = self._layers[layer] = self._allocate(smaller.tensors)
            for target, source in zip(larger.tensors, smaller.tensors, strict=True):
                target[:filled] = source[:filled]
            smaller.close()

    def adopt(self, layer: int, tensors: list[Tensor]) -> None:
        """Take over a layer from the device."""
        home = self._layers[layer] = self._allocate(tensors)
        self._device.host_waits_for(self._copy(home.tensors, tensors, self._filled))

    def begin_pass(self, filled: int, used: int) -> None:
        self._filled, self._used = filled, used
        if self._layers:
            self._next = self._fetch(min(self._layers))

    def open(self, layer: int, like: list[Tensor], written: Tensor) -> list[Tensor]:
        """The layer's tensors on the device, of which the caller is going to write some slots."""
        if not self._open or self._open.layer != layer:
            self._send_back()
            if layer not in self._layers:
                self._layers[layer] = self._allocate(like)
            if not self._next or self._next.layer != layer:
                self._drop_next()
                self._receive()
                self._next = self._fetch(layer)
            self._open, self._next = self._next, None
            self._device.compute_waits_for(self._open.arrival)
            following = min((other for other in self._layers if other > layer), default=None)
            if following is not None:
                self._next = self._fetch(following)
        self._written.append(written)
        return self._open.tensors

    def end_pass(self) -> None:
        self._send_back()
        self._receive()
        self._drop_next()

    def close(self) -> None:
        if self._layers:
            self._device.drain()
        self._open = self._next = self._return = None
        for memory in filter(None, [*self._layers.values(), self._inbox]):
            memory.close()
        self._layers.clear()
        self._inbox = None

    def _fetch(self, layer: int) -> _Visit:
        home = self._layers[layer].tensors
        device = self._device.torch_device
        tensors = [each.new_empty((self._used, *each.shape[1:]), device=device) for each in home]
        return _Visit(layer, tensors, self._copy(tensors, home, self._filled))

    def _drop_next(self) -> None:
        if self._next:  # Its memory must not be reused while the copy still writes there.
            self._device.compute_waits_for(self._next.arrival)
            self._next = None

    def _send_back(self) -> None:
        """Start to copy the open layer's new states to the host."""
        visit, written = self._open, self._written
        self._open, self._written = None, []
        if not (visit and written):
            return
        self._receive()
        slots = torch.cat(written)
        on_device = slots.to(self._device.torch_device)
        sent = [tensor.index_select(0, on_device) for tensor in visit.tensors]
        if not (self._inbox and self._inbox.reshape(sent, len(slots))):
            if self._inbox:
                self._inbox.close()
            self._inbox = PinnedTensors(sent, len(slots), self._device)
        received = self._inbox.tensors
        arrival = self._copy(received, sent, len(slots))
        self._return = _Return(visit.layer, slots, sent, received, arrival)

    def _receive(self) -> None:
        """Put the states that were sent back into their slots."""
        if self._return:
            layer, slots, _, received, arrival = self._return
            self._device.host_waits_for(arrival)
            for home, states in zip(self._layers[layer].tensors, received, strict=True):
                home.index_copy_(0, slots, states)
            self._return = None

    def _copy(self, targets: list[Tensor], sources: list[Tensor], count: int) -> Event:
        """Copy the first slots, after the computing that wrote the source or used the target."""
        self._device.copy_waits_for(self._device.mark_compute())
        pairs = zip(targets, sources, strict=True) if count else ()
        return self._device.copy([(as_bytes(to[:count]), as_bytes(of[:count])) for to, of in pairs])

    def _allocate(self, like: list[Tensor]) -> PinnedTensors:
        return PinnedTensors(like, self._capacity, self._device)
