"""The keys and values in each slot of the cache, for every layer."""

from torch import Tensor

from layerfeed.batch.engines.paged.gathering import Gatherer
from layerfeed.batch.engines.paged.offload import HostLayers
from layerfeed.common.spread import spread
from layerfeed.pipeline.devices.interface import Device


class Store:
    """Has a tensor of keys and one of values for each layer, whose first axis is the slot.

    A layer is made when the model first gives it states, since only those tell its shape. Of the
    `layer_count` that are expected, some may be kept on the host.
    """

    def __init__(self, layer_count: int, device: Device | None) -> None:
        self.capacity = 0
        self.gatherer = Gatherer()
        self._layer_count = layer_count
        self._used = 0
        self._ranks: dict[int, int] = {}  # Not every layer of a model has keys.
        self._on_device: dict[int, list[Tensor]] = {}
        self._on_host = HostLayers(device) if device else None
        self._offloaded: set[int] = set()

    @property
    def offloads(self) -> bool:
        return bool(self._offloaded)

    def resize(self, capacity: int, layers_on_host: int) -> None:
        """Make room for more slots, one layer at a time. A layer on the host stays there."""
        self.capacity = capacity
        if self._on_host:
            self._on_host.resize(capacity, self._used)
            candidates = [n for n in range(self._layer_count) if n not in self._offloaded]
            for layer in spread(candidates, max(0, layers_on_host - len(self._offloaded)), _one):
                self._offloaded.add(layer)
                if layer in self._on_device:
                    self._on_host.adopt(layer, self._on_device.pop(layer))
        for tensors in self._on_device.values():
            for number, tensor in enumerate(tensors):
                tensors[number] = tensor.new_empty((capacity, *tensor.shape[1:]))
                tensors[number][: self._used] = tensor[: self._used]

    def begin_pass(self, used: int) -> None:
        """Say that the pass uses no slot from `used` on."""
        if self._on_host:
            self._on_host.begin_pass(self._used, used)
        self._used = used

    def end_pass(self) -> None:
        if self._on_host:
            self._on_host.end_pass()

    def write(
        self, layer: int, slots: Tensor, slots_on_device: Tensor, states: list[Tensor]
    ) -> list[Tensor]:
        """Put keys and values into these slots, and return the layer's tensors on the device."""
        layer = self._ranks.setdefault(layer, len(self._ranks))
        if self._on_host and layer in self._offloaded:
            tensors = self._on_host.open(layer, states, slots)
        elif layer in self._on_device:
            tensors = self._on_device[layer]
        else:
            tensors = [each.new_empty((self.capacity, *each.shape[1:])) for each in states]
            self._on_device[layer] = tensors
        for tensor, new in zip(tensors, states, strict=True):
            tensor.index_copy_(0, slots_on_device, new)
        return tensors

    def close(self) -> None:
        self._on_device.clear()
        self.gatherer = Gatherer()
        if self._on_host:
            self._on_host.close()


def _one(_: object) -> int:
    return 1
