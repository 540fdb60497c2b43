"""Reading a local file around the page cache, where the system allows it."""

import contextlib
import ctypes
import errno
import mmap
import os
import sys
import threading
from pathlib import Path

from layerfeed.common.errors import ChangedError
from layerfeed.common.sizes import round_up
from layerfeed.storage.protocol import PAGE

_BOUNCE_BYTES = 1 << 20
_per_thread = threading.local()


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class DirectFile:
    """An open file that is read around the page cache, if `direct`. Threads may read at once."""

    def __init__(self, path: Path, *, direct: bool = True) -> None:
        self.path = path
        self.raw = path.open("rb", buffering=0)
        self.direct = direct and self._set_direct(True)
        self._position = threading.Lock()

    def status(self) -> os.stat_result:
        """The status of the file that is open, even if another has been given its name."""
        if sys.platform == "win32":
            # There an open file keeps its name, and Python 3.12.0's `fstat` fails on exFAT.
            return self.path.stat()
        return os.fstat(self.raw.fileno())

    def _set_direct(self, wanted: bool) -> bool:
        """Switch the page cache off or on. Return whether reads must now be aligned."""
        if sys.platform == "win32":
            return False
        import fcntl

        with contextlib.suppress(OSError):  # Some file systems refuse, and are read buffered.
            if sys.platform == "darwin":
                fcntl.fcntl(self.raw, fcntl.F_NOCACHE, int(wanted))
            elif hasattr(os, "O_DIRECT"):
                flags = fcntl.fcntl(self.raw, fcntl.F_GETFL) & ~os.O_DIRECT
                fcntl.fcntl(self.raw, fcntl.F_SETFL, flags | (os.O_DIRECT if wanted else 0))
                return wanted
        return False

    def fill(self, offset: int, buffer: memoryview) -> None:
        """Fill the whole buffer from `offset` on. It raises if the file ends too soon.

        If a direct read fails, this and all later reads go through the page cache.
        """
        if not hasattr(_per_thread, "bounce"):
            # Private, or a process that is forked from this thread would share it.
            _per_thread.bounce = memoryview(mmap.mmap(-1, _BOUNCE_BYTES, access=mmap.ACCESS_COPY))
        while buffer:
            direct = self.direct
            try:
                if direct:
                    count = self._read_direct(offset, buffer, _per_thread.bounce)
                else:
                    count = self._read_buffered(offset, buffer)
            except OSError as error:
                if not direct or error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                count = 0
            if count <= 0:
                if not direct:
                    raise ChangedError.of(str(self.path))
                self.direct = self._set_direct(False)
                continue
            offset += count
            buffer = buffer[count:]

    def _read_buffered(self, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.raw.fileno(), [buffer], offset)
        with self._position:
            self.raw.seek(offset)
            return self.raw.readinto(buffer) or 0

    def _read_direct(self, offset: int, buffer: memoryview, bounce: memoryview) -> int:
        """Read whole pages, as O_DIRECT demands. Return the bytes that reached the buffer."""
        lead = offset % PAGE
        if address_of(buffer) % PAGE != lead or len(buffer) < 2 * PAGE:
            # The buffer is not aligned as the file is, so all of it goes by the bounce buffer.
            pages = bounce[: round_up(lead + len(buffer), PAGE)]
            count = min(os.preadv(self.raw.fileno(), [pages], offset - lead) - lead, len(buffer))
            if count > 0:
                buffer[:count] = pages[lead : lead + count]
            return count

        # One call: the partial pages at both ends go to the bounce buffer, the rest in place.
        head = -offset % PAGE
        tail = (len(buffer) - head) % PAGE
        end = len(buffer) - tail
        first = bounce[: PAGE if head else 0]
        last = bounce[PAGE : 2 * PAGE if tail else 0]
        parts = [part for part in (first, buffer[head:end], last) if part]
        count = min(os.preadv(self.raw.fileno(), parts, offset - lead) - lead, len(buffer))
        buffer[:head] = first[lead:]
        buffer[end:] = last[:tail]
        return count
