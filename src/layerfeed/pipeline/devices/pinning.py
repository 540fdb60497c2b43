"""Pinning a range of host memory, a piece at a time.

A driver goes on copying from the pages that it pinned, even after the program has unmapped them.
So memory must stay mapped for as long as any of it is registered.
"""

import contextlib
import os

import torch

from layerfeed.common.errors import LayerfeedError
from layerfeed.pipeline.devices.interface import Pinner

# Pieces end at multiples of this in the address space. One that is refused slows only itself.
PIECE = 64 << 20
# These keep their memory mapped. If a release is cut short, that leaks and does nothing worse.
_unreleased: set["Registration"] = set()


def cut_into_pieces(start: int, size: int) -> list[range]:
    """The parts of a range of addresses that lie in one piece each."""
    edges = [start, *range(start - start % PIECE + PIECE, start + size, PIECE), start + size]
    return list(map(range, edges, edges[1:]))


class Registration:
    """The pieces of `memory` that are pinned."""

    def __init__(self, memory: torch.Tensor, pinner: Pinner) -> None:
        self._memory, self._pinner = memory, pinner
        self._process = os.getpid()
        self._untried = {
            piece.start // PIECE: piece for piece in cut_into_pieces(memory.data_ptr(), len(memory))
        }
        self._pinned: set[int] = set()

    def pin(self, span: range) -> None:
        """Try the pieces that these offsets reach into, if they have not been tried."""
        if not (self._untried and span):
            return
        for part in cut_into_pieces(self._memory.data_ptr() + span.start, len(span)):
            if piece := self._untried.get(part.start // PIECE):
                self._pin(piece)
                del self._untried[part.start // PIECE]

    def release(self) -> bool:
        """Unpin it all, from any thread. Return whether its pages may now be given back."""
        if self._pinned and os.getpid() == self._process:  # A forked child must not call CUDA.
            with contextlib.suppress(RuntimeError):  # After a fatal error, no copy is running.
                self._pinner.drain()
            for start in list(self._pinned):
                with contextlib.suppress(RuntimeError):
                    if self._pinner.unpin(start):
                        self._pinned.remove(start)
        if not self._pinned:
            _unreleased.discard(self)
        return not self._pinned

    def _pin(self, piece: range) -> None:
        if piece.start in self._pinned:  # Ctrl-C cut the last try short, before or after its call.
            self._pinner.unpin(piece.start)
        # Noted first, so that Ctrl-C cannot leave a registration that nothing knows of.
        _unreleased.add(self)
        self._pinned.add(piece.start)
        try:
            is_pinned = self._pinner.pin(piece.start, len(piece))
        except LayerfeedError:  # The registration that is there is not ours to undo.
            self._pinned.remove(piece.start)
            raise
        if not is_pinned:
            self._pinned.remove(piece.start)
