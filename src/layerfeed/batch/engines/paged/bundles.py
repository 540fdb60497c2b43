"""Laying out the tokens of many rows as one call of the model, with next to no padding.

The tokens follow one another, and are cut into bundles of equal width, which are the rows of the
call. A bundle attends to all keys that its tokens see, with one copy of those that they share, and
a mask keeps the tokens of different rows apart. Wide bundles read shared keys less often, and
narrow ones waste less on masked keys.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerfeed.batch.engines.paged.slots import Slots
from layerfeed.batch.rows import shared_length
from layerfeed.models.chunks.masks import Visibility

Numbers = NDArray[np.int64]
_WIDTHS = (4, 16, 64, 256, 1024)
# Copying a key for a bundle takes about as long as this many queries take to attend to it. A lone
# query needs no copy for each head.
_COST_OF_A_KEY = 32
_COST_OF_A_KEY_FOR_ONE = 12


class Span(NamedTuple):
    """A row's tokens from `start` to the end of `slots`, which begin at the row's first token."""

    slots: Slots
    start: int


class Keys(NamedTuple):
    """The slots that each bundle reads, and which of its tokens see them."""

    slots: Tensor
    visibility: Visibility


@dataclass(frozen=True)
class Layout:
    """The `width` that suits some spans, and how many keys each bundle then has."""

    width: int
    key_counts: Numbers

    @classmethod
    def choose(cls, spans: list[Span], given: int | None = None, total: int = 0) -> "Layout":
        """The cheapest layout, or that of a `given` width. With padding, it has `total` tokens."""
        positions, new_keys = _keys_of_tokens(spans)
        count = len(positions)
        layouts = []
        for most in (given,) if given else (1, *_WIDTHS):
            width = -(-count // -(-count // most))  # The narrowest for that many bundles.
            if total:
                width = next(each for each in range(min(most, total), 0, -1) if total % each == 0)
            firsts = np.arange(0, count, width)
            later_keys = np.add.reduceat(new_keys, firsts) - new_keys[firsts]
            keys = positions[firsts] + 1 + later_keys
            blank = max(0, total // width - len(keys))
            layouts.append(cls(width, np.pad(keys, (0, blank), constant_values=positions[-1] + 1)))
        return min(layouts, key=cls._cost)

    @property
    def padded_keys(self) -> int:
        return len(self.key_counts) * int(self.key_counts.max())

    def _cost(self) -> int:
        of_a_key = _COST_OF_A_KEY if self.width > 1 else _COST_OF_A_KEY_FOR_ONE
        return self.padded_keys * (of_a_key + self.width)


class Bundles:
    """The tensors for one call. Copies of the last token fill it up to `count` bundles."""

    def __init__(self, spans: list[Span], count: int, width: int, device: torch.device) -> None:
        self._size = count * width
        self._width = width
        self._device = device
        self._keys = [_keys_of(bundle, width) for bundle in _cut(spans, width)]
        last = Span(spans[-1].slots, len(spans[-1].slots) - 1)
        self._keys += [_keys_of([last], width)] * (count - len(self._keys))
        positions = [np.arange(span.start, len(span.slots)) for span in spans]
        self._positions = self._padded(np.concatenate(positions))
        self.positions = self.arrange(self._positions)

    def arrange(self, values: Numbers) -> Tensor:
        """A value for each token, in the shape of the call."""
        return torch.from_numpy(self._padded(values).reshape(-1, self._width)).to(self._device)

    def keys(self, window: int | None) -> Keys:
        """What a layer with this window reads."""
        bundles = self._keys
        if window:
            firsts = np.arange(0, len(self._positions), self._width)
            earliest = np.minimum.reduceat(self._positions, firsts)
            bundles = [
                keys[:, keys[1] > position - window]
                for keys, position in zip(bundles, earliest, strict=True)
            ]
        counts = [keys.shape[1] for keys in bundles]
        table = np.zeros((4, len(bundles), max(counts)), dtype=np.int32)
        for number, keys in enumerate(bundles):
            table[:, number, : counts[number]] = keys
            # A slot that was never written may hold NaN, which no mask hides.
            table[0, number, counts[number] :] = keys[0, 0]
        slots, positions, first_query, end_query = torch.from_numpy(table).to(self._device)
        visibility = Visibility(
            query_positions=self.positions.int(),
            key_positions=positions,
            first_query=first_query,
            end_query=end_query,
            key_counts=counts,
            window=window,
        )
        return Keys(slots, visibility)

    def _padded(self, values: Numbers) -> Numbers:
        return np.pad(values, (0, self._size - len(values)), mode="edge")


def _keys_of_tokens(spans: list[Span]) -> tuple[Numbers, Numbers]:
    """Each token's position, and the keys that it sees and the token before it does not."""
    positions = np.concatenate([np.arange(span.start, len(span.slots)) for span in spans])
    new_keys = np.ones_like(positions)
    first = 0
    earlier = spans[0].slots[:0]
    for slots, start in spans:
        shared = shared_length(earlier, slots)
        new_keys[first] = max(0, start + 1 - shared)
        new_keys[first + 1 : first + max(1, shared - start)] = 0
        first += len(slots) - start
        earlier = slots
    return positions, new_keys


def _cut(spans: list[Span], width: int) -> Iterator[list[Span]]:
    """The spans of each bundle."""
    bundle: list[Span] = []
    room = width
    for slots, start in spans:
        while start < len(slots):
            stop = min(len(slots), start + room)
            bundle.append(Span(slots[:stop], start))
            room -= stop - start
            start = stop
            if not room:
                yield bundle
                bundle, room = [], width
    if bundle:
        yield bundle


def _keys_of(bundle: list[Span], width: int) -> Numbers:
    """Four numbers for each key: its slot, its position, and the range of tokens that see it."""
    keys = np.empty((4, sum(len(span.slots) for span in bundle)), dtype=np.int64)
    count = query = 0
    earlier = seen = bundle[0].slots[:0]  # The slots of the last span, and their places in `keys`.
    for slots, start in bundle:
        shared = shared_length(earlier, slots)
        keys[3, seen[shared:]] = query
        added = slice(count, count + len(slots) - shared)
        keys[0, added] = slots[shared:]
        keys[1, added] = np.arange(shared, len(slots))
        keys[2, added] = query
        keys[3, added] = width
        seen = np.concatenate([seen[:shared], np.arange(added.start, added.stop)])
        earlier, count = slots, added.stop
        query += len(slots) - start
    return keys[:, :count].copy()
