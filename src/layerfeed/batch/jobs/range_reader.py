"""A file object for an object in a bucket."""

from collections.abc import Callable

from fsspec.spec import AbstractBufferedFile


class RangeReader(AbstractBufferedFile):  # type: ignore[misc]
    """A file whose ranges come from `read_range(start, end)`, about `block` bytes at a time."""

    def __init__(
        self, path: str, size: int, read_range: Callable[[int, int], bytes], block: int
    ) -> None:
        super().__init__(None, path, "rb", block, size=size)
        self._read_range = read_range

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._read_range(start, end)
