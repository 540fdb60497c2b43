"""Host memory that is mapped once and reused."""

import contextlib
import mmap
import sys
import weakref

import torch

from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size
from layerfeed.pipeline.devices.interface import Pinner
from layerfeed.pipeline.devices.pinning import Registration

_MADV_WIPEONFORK = 18  # Python has no name for it.


class HostMemory:
    """Page-aligned bytes, as a buffer for stores and as a tensor. Untouched pages cost nothing.

    With a `pinner` they can be pinned. They are then unpinned before they are unmapped, whether
    the memory is discarded or collected.
    """

    def __init__(self, size: int, pinner: Pinner | None = None) -> None:
        try:
            pages = _map(max(size, 1))
        except (OSError, OverflowError):
            raise OptionError(
                f"The system refuses {format_size(size)} of memory. Pass a smaller host_memory."
            ) from None
        self.buffer = memoryview(pages)[:size]
        self.tensor = torch.frombuffer(pages, dtype=torch.uint8)[:size]
        self._pages = pages
        self._registration: Registration | None = None
        if pinner and size:
            self._registration = Registration(self.tensor, pinner)
            self._finalizer = weakref.finalize(self, self._registration.release)

    def pin(self, span: range) -> None:
        """Pin at least these offsets, as far as the system allows. Nothing may be writing there."""
        if self._registration:
            self._registration.pin(span)

    def give_back_pages(self) -> None:
        """The content is lost, and the memory can still be used. Pinned pages stay."""
        if hasattr(mmap, "MADV_DONTNEED") and not self._registration:
            with contextlib.suppress(OSError):
                self._pages.madvise(mmap.MADV_DONTNEED)

    def discard(self) -> None:
        if self._registration and self._registration.release():
            self._finalizer.detach()
            self._registration = None
        self.give_back_pages()  # Now, even if a traceback somewhere still holds a view of them.
        del self.buffer, self.tensor, self._pages


def _map(size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        # Huge pages make direct reads cheaper. Copy-on-write after a fork could lose such a read.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                pages.madvise(advice)
    return pages
