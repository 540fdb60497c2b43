"""The conformance suite that every store passes. It needs pytest, and no plugin.

Subclass it among your own tests:

    class TestMyStore(StoreConformance):
        def put(self, name, data): ...    # write a file without using the store
        def open(self): ...               # return a new store on that same folder
"""

import asyncio
import mmap
import random
from collections.abc import Awaitable, Callable

import pytest

from layerfeed.storage.protocol import PAGE, FileInfo, Store

__all__ = ["StoreConformance"]

_DATA = random.Random(0).randbytes(3_000_017)
_NAME = "weights.bin"


async def _read(store: Store, file: FileInfo, offset: int, size: int) -> bytes:
    buffer = bytearray(size)
    await store.read_into(file, offset, memoryview(buffer))
    return bytes(buffer)


class StoreConformance:
    """Subclass it with `put` and `open`. Each test must start from an empty folder."""

    can_list = True
    """False for a store whose `list` raises `NotImplementedError`."""

    def put(self, name: str, data: bytes) -> None:
        """Create or replace a file."""
        raise NotImplementedError

    def open(self) -> Store:
        """Return a new store. An event loop is running."""
        raise NotImplementedError

    def _check(self, test: Callable[[Store, FileInfo], Awaitable[None]]) -> None:
        async def main() -> None:
            store = self.open()
            try:
                await test(store, await store.stat(_NAME))
            finally:
                await store.aclose()

        self.put(_NAME, _DATA)
        asyncio.run(main())

    def test_stat_is_repeatable(self) -> None:
        async def test(store: Store, file: FileInfo) -> None:
            assert (file.name, file.size) == (_NAME, len(_DATA))
            assert await store.stat(_NAME) == file

        self._check(test)

    @pytest.mark.parametrize("name", ["absent.bin", "folder", "weights"])
    def test_stat_of_what_is_not_a_file(self, name: str) -> None:
        async def test(store: Store, _: FileInfo) -> None:
            with pytest.raises(FileNotFoundError):
                await store.stat(name)

        self.put("folder/inner.txt", b"x")
        self._check(test)

    def test_list(self) -> None:
        async def test(store: Store, _: FileInfo) -> None:
            if self.can_list:
                assert sorted(await store.list()) == ["folder/inner.txt", _NAME]
            else:
                with pytest.raises(NotImplementedError):
                    await store.list()

        self.put("folder/inner.txt", b"x")
        self._check(test)

    @pytest.mark.parametrize("name", ["a b+c.bin", "50%25 [x]#1&=.bin", "größe/模型.bin"])
    def test_odd_names(self, name: str) -> None:
        async def test(store: Store, _: FileInfo) -> None:
            assert await _read(store, await store.stat(name), 1, 3) == b"bcd"

        self.put(name, b"abcde")
        self._check(test)

    def test_empty_file_and_empty_read(self) -> None:
        async def test(store: Store, file: FileInfo) -> None:
            empty = await store.stat("empty")
            assert empty.size == 0
            assert await _read(store, empty, 0, 0) == b""
            assert await _read(store, file, 5, 0) == b""

        self.put("empty", b"")
        self._check(test)

    def test_any_range_at_any_address_fills_the_buffer_and_no_more(self) -> None:
        async def test(store: Store, file: FileInfo) -> None:
            end = len(_DATA)
            ranges = [(0, end), (0, 1), (end - 1, 1), (PAGE, 4 * PAGE), (PAGE - 1, 2)]
            ranges += [(8, 1_500_000), (PAGE, 3 * PAGE + 5), (end - 70_001, 70_001)]
            for offset, size in ranges:
                for start in (PAGE + offset % PAGE, PAGE + 3):
                    memory = memoryview(mmap.mmap(-1, size + 3 * PAGE))
                    await store.read_into(file, offset, memory[start : start + size])
                    expected = bytes(start) + _DATA[offset : offset + size]
                    matches = bytes(memory) == expected.ljust(len(memory), b"\0")
                    assert matches, f"{size} bytes from {offset}"

        self._check(test)

    def test_concurrent_reads(self) -> None:
        async def test(store: Store, file: FileInfo) -> None:
            offsets = range(0, 2_900_000, 120_001)
            parts = await asyncio.gather(*(_read(store, file, at, 99_999) for at in offsets))
            matches = parts == [_DATA[at : at + 99_999] for at in offsets]
            assert matches

        self._check(test)

    def test_read_past_the_end_raises(self) -> None:
        async def test(store: Store, file: FileInfo) -> None:
            (result,) = await asyncio.gather(
                _read(store, file, file.size - 5, 10), return_exceptions=True
            )
            assert isinstance(result, Exception)

        self._check(test)

    def test_replaced_file_gives_the_first_version_or_an_error(self) -> None:
        async def test(store: Store, file: FileInfo) -> None:
            assert await _read(store, file, 0, 100) == _DATA[:100]
            await asyncio.sleep(0.05)  # Versions may be timestamps.
            self.put(_NAME, _DATA[::-1])
            (result,) = await asyncio.gather(_read(store, file, 500, 100), return_exceptions=True)
            assert isinstance(result, Exception) or result == _DATA[500:600]

        self._check(test)

    def test_nothing_is_written_after_cancellation(self) -> None:
        async def test(store: Store, file: FileInfo) -> None:
            buffers = []
            for delay in (0, 0.0002, 0.001, 0.003, 0.01):
                buffer = memoryview(bytearray(file.size))
                task = asyncio.ensure_future(store.read_into(file, 0, buffer))
                await asyncio.sleep(delay)
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
                buffer[:] = bytes(file.size)
                buffers.append(buffer)
            assert await _read(store, file, 7, 100) == _DATA[7:107]
            await asyncio.sleep(0.2)
            untouched = all(bytes(buffer) == bytes(file.size) for buffer in buffers)
            assert untouched

        self._check(test)

    def test_close_twice(self) -> None:
        async def test(store: Store, file: FileInfo) -> None:
            assert await _read(store, file, 0, 4) == _DATA[:4]
            await store.aclose()

        self._check(test)
