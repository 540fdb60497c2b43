"""The rules of Windows and macOS, imposed on whichever system runs the tests."""

import _thread
import ast
import asyncio
import errno
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import layerfeed
from layerfeed.cli.main import main
from layerfeed.storage.backends import direct_io
from layerfeed.storage.cache import folder as cache_folder
from layerfeed.storage.location import Location
from layerfeed.storage.loop import StoreLoop
from tests.support.checkpoints import assert_right

ONLY_ON_SOME_SYSTEMS = {"fcntl", "grp", "msvcrt", "pwd", "pty", "resource", "termios", "winreg"}
F_NOCACHE = 48


@pytest.fixture
def open_files_are_fixed(monkeypatch):
    """Windows neither deletes, renames nor replaces an open file. Returns the refused paths."""
    refused = []

    def guard(name):
        real = getattr(os, name)

        def unless_open(*paths, **options):
            held = {file.path for file in psutil.Process().open_files()}
            for path in map(os.path.realpath, paths):
                # filelock has other code for Windows.
                if path in held and not path.endswith("lock"):
                    refused.append(path)
                    raise PermissionError(errno.EACCES, "It is being used by another process", path)
            return real(*paths, **options)

        monkeypatch.setattr(os, name, unless_open)

    for name in ("remove", "rename", "replace", "unlink"):
        guard(name)
    return refused


def test_no_open_file_is_deleted_or_replaced(open_files_are_fixed, stream, server, tiny, tmp_path):
    packed, cache = tmp_path / "packed", tmp_path / "cache"
    layerfeed.pack(server.url, packed)
    assert_right(stream(packed), tiny)

    cached = stream(server.url, disk_cache="8MB", cache_dir=cache)
    assert_right(cached, tiny)
    assert cached.feed.stats().bytes_from_cache > 0
    assert main(["cache", "clear", "--cache-dir", str(cache)]) == 0
    assert_right(cached, tiny)
    assert open_files_are_fixed == []

    with (tmp_path / "open").open("wb"), pytest.raises(PermissionError):
        (tmp_path / "open").unlink()


def test_ctrl_c_ends_a_wait_that_no_signal_wakes(tmp_path):
    """On Windows, Ctrl-C only sets a flag, as `interrupt_main` does."""
    finished = []

    async def stall():
        await asyncio.sleep(0.1)
        _thread.interrupt_main()
        await asyncio.sleep(60)
        finished.append(True)

    loop = StoreLoop(Location(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        loop.run(stall())
    with pytest.raises(KeyboardInterrupt):
        list(loop.in_order([stall()], ahead=1))
    loop.close()
    assert not finished


@pytest.mark.parametrize(("system", "calls"), [("darwin", [(F_NOCACHE, 1)]), ("win32", [])])
def test_reads_need_no_alignment(tmp_path, monkeypatch, system, calls):
    seen = []
    fcntl = SimpleNamespace(F_NOCACHE=F_NOCACHE, fcntl=lambda _, *call: seen.append(call))
    data = bytes(range(251)) * 100
    (tmp_path / "file").write_bytes(data)
    monkeypatch.setattr(direct_io, "sys", SimpleNamespace(platform=system))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl if calls else None)
    monkeypatch.delattr(os, "O_DIRECT", raising=False)
    if system == "win32":
        monkeypatch.delattr(os, "preadv", raising=False)

    file, buffer = direct_io.DirectFile(tmp_path / "file"), bytearray(9999)
    with file.raw:
        file.fill(77, memoryview(buffer))
    assert buffer == data[77:][:9999]
    assert seen == calls
    assert not file.direct


def test_the_cache_on_windows_is_in_local_app_data(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_folder, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path))
    assert cache_folder.default_cache_dir() == tmp_path / "layerfeed"


def test_no_file_needs_one_systems_module_to_be_imported():
    imported = set()
    for path in Path(layerfeed.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    assert "threading" in imported
    assert not imported & ONLY_ON_SOME_SYSTEMS
