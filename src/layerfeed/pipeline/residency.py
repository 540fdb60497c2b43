"""The one record of which weights are in memory for good."""

from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

import torch

from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.units import Loaded, Unit

# Makes the tensors of a converted unit from its bytes, each under the key that will ask for it.
Convert = Callable[[Unit, Loaded], Mapping[object, torch.Tensor]]


class Residency:
    """Knows which units will be resident, which of them have arrived, and their tensors.

    `unit in residency` says whether it has arrived. Most resident units keep their stored bytes. A
    converted one keeps only the tensors that `convert` makes of them, such as a cast.
    """

    def __init__(self, allocation: Allocation, convert: Convert | None = None) -> None:
        self._planned = frozenset(allocation.resident)
        self._converted = frozenset(allocation.converted)
        self._convert = convert
        self._arrived: set[Unit] = set()
        self._bytes: dict[Unit, Loaded] = {}
        # Weak, since a model may replace a weight any number of times.
        self._tensors: WeakKeyDictionary[object, torch.Tensor] = WeakKeyDictionary()

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._arrived

    @property
    def is_empty(self) -> bool:
        return not self._arrived

    def keeps(self, unit: Unit) -> bool:
        """Whether the unit is resident, or will be once it has been read."""
        return unit in self._planned

    def converts(self, unit: Unit) -> bool:
        return unit in self._converted

    def admit(self, unit: Unit, loaded: Loaded) -> None:
        """Take in a unit that it `keeps`. A converted one needs its bytes no longer."""
        if unit in self._converted:
            assert self._convert
            self._tensors.update(self._convert(unit, loaded))
        else:
            self._bytes[unit] = loaded
        self._arrived.add(unit)

    def bytes_of(self, unit: Unit) -> Loaded | None:
        return self._bytes.get(unit)

    def tensor_of(self, key: object) -> torch.Tensor | None:
        return self._tensors.get(key)

    def keep_tensor(self, key: object, tensor: torch.Tensor) -> None:
        """Remember a tensor that stays valid, such as a view of resident bytes."""
        self._tensors[key] = tensor

    def drop_tensor(self, key: object) -> None:
        self._tensors.pop(key, None)

    def bytes_to_convert(self) -> int:
        """The memory that the converted units which have not arrived will take."""
        return sum(unit.converted_size for unit in self._converted - self._arrived)

    def clear(self) -> None:
        self._arrived.clear()
        self._bytes.clear()
        self._tensors.clear()
