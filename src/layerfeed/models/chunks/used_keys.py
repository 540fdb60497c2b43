"""Freeing the copies of keys and values that a call's attention has used.

An attention module holds them until it returns, and so while it waits for its output projection.
If every call of a pass did that, the copies would grow with the square of a prompt's length.
"""

import weakref

from torch import Tensor

from layerfeed.weights.compat import let_go_of_memory


class UsedKeys:
    """Those of one call. A model that looked at them again would find them empty, and raise."""

    def __init__(self) -> None:
        self._given: list[weakref.ref[Tensor]] = []
        self._used: list[weakref.ref[Tensor]] = []

    def note_given(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Note what the cache gives a layer, and return it."""
        keys, values = keys.detach(), values.detach()  # So that they are no views of the cache.
        self._given = [weakref.ref(keys), weakref.ref(values)]
        self._used = []
        return keys, values

    def note_used(self, keys: Tensor, values: Tensor) -> None:
        """Note what attention has taken, which a model may have expanded from what it was given."""
        self._used += [*self._given, weakref.ref(keys), weakref.ref(values)]

    def free(self) -> None:
        while self._used:
            tensor = self._used.pop()()
            if tensor is not None:
                let_go_of_memory(tensor)
