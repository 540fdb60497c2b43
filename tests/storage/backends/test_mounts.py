"""Models on Google Drive, NFS and other mounts."""

import asyncio
import errno
import hashlib
import json
import os
import threading
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

from layerfeed import LayerfeedError, pack
from layerfeed.storage.backends.local import LocalStore
from layerfeed.storage.extents import read_bytes
from layerfeed.storage.mounts import Partition, find_mount
from layerfeed.storage.network.retry import RetryingStore
from layerfeed.storage.registry import path_in
from tests.support.checkpoints import IDS, assert_right, weight_files, write_llama
from tests.support.mounts import pretend_mounted, remount

DATA = bytes(range(251)) * 10_000
TABLES = {
    "linux": [
        ("/dev/sda1", "/", "ext4", "rw"),
        ("drive", "/content/drive", "fuse.drive", "rw"),
        ("bucket", "/gcs", "fuse.gcsfuse", "rw"),
        ("mountpoint-s3", "/s3", "fuse", "ro"),
        ("/dev/fuse", "/weights", "fuse", "ro"),
        ("systemd-1", "/home", "autofs", "rw"),
        ("filer:/home", "/home", "nfs4", "rw"),
        ("/dev/nvme0n1", "/home/scratch", "xfs", "rw"),
        ("//nas/models", "/mnt/my share", "cifs", "rw"),
        ("10.0.0.1@tcp:/fsx", "/fsx", "lustre", "rw"),
        ("/dev/sdb1", "/media/usb", "fuseblk", "rw"),
        ("disks", "/pool", "fuse.mergerfs", "rw"),
    ],
    "darwin": [
        ("/dev/disk3s1", "/", "apfs", "ro,local,rootfs"),
        ("//me@nas/models", "/Volumes/models", "smbfs", "rw,nosuid"),
        ("drivefs", "/Volumes/GoogleDrive", "dfsfuse_DFS", "rw,local"),
        ("/dev/disk4s1", "/Volumes/T7", "exfat", "rw,local"),
    ],
    "win32": [
        ("C:\\", "C:\\", "NTFS", "rw,fixed"),
        ("E:\\", "E:\\", "FAT32", "rw,removable"),
        ("G:\\", "G:\\", "FAT32", "rw,fixed"),
        ("R:\\", "R:\\", "FUSE-rclone", "rw,fixed"),
        ("Z:\\", "Z:\\", "NTFS", "rw,remote"),
    ],
}


@pytest.fixture
def drive(copy, monkeypatch):
    pretend_mounted(monkeypatch, copy, "fuse.drive")
    return copy


@pytest.fixture
def share(tmp_path, monkeypatch):
    """A mount with one file, `data`."""
    (folder := tmp_path / "share").mkdir()
    (folder / "data").write_bytes(DATA)
    pretend_mounted(monkeypatch, folder, "fuse.rclone")
    return folder


def with_store(folder, test):
    async def main():
        store = RetryingStore(LocalStore(folder), "the share")
        try:
            return await test(store, await store.stat("data"))
        finally:
            await store.aclose()

    return asyncio.run(main())


def fail_calls(monkeypatch, name, codes, is_hit=lambda *_: True):
    """Have a function of `os` fail with each of the codes in turn, and then work."""
    real = getattr(os, name)

    def call(*args, **kwargs):
        if codes and is_hit(*args):
            code = codes.pop(0)
            raise OSError(code, os.strerror(code))
        return real(*args, **kwargs)

    monkeypatch.setattr(os, name, call)


def test_a_passing_fault_is_retried_and_the_traffic_is_named(stream, drive, monkeypatch, caplog):
    on_opening = [errno.EIO] * 3
    fail_calls(monkeypatch, "stat", on_opening, lambda path: str(path).startswith(str(drive)))
    model = stream(drive)
    assert "again for every token" in caplog.text
    on_reading = [errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ENOENT]
    retries = model.feed.stats().retries
    fail_calls(monkeypatch, "preadv", on_reading)
    assert_right(model, drive)
    assert on_opening == on_reading == []
    assert model.feed.stats().retries == retries + 4


def test_the_disk_cache_survives_a_remount_but_not_new_weights(stream, drive, tmp_path, caplog):
    def bytes_read():
        model = stream(drive, disk_cache="1GB", cache_dir=tmp_path / "cache")
        assert_right(model, drive)
        return model.feed.stats().bytes_read

    first = bytes_read()
    assert "every token" not in caplog.text
    remount(drive)
    assert bytes_read() == 0
    write_llama(drive, shard_size="200KB", seed=1)
    assert bytes_read() == first > 0


@pytest.mark.parametrize(
    ("platform", "path", "is_remote"),
    [
        ("linux", "/content/drive/MyDrive/model", True),
        ("linux", "/content/drive2/model", False),
        *(("linux", f"{top}/m", True) for top in ("/gcs", "/s3", "/weights", "/home", "/fsx")),
        ("linux", "/mnt/my share/m", True),
        *(("linux", f"{top}/m", False) for top in ("/home/scratch", "/media/usb", "/pool")),
        ("darwin", "/Users/me/m", False),
        ("darwin", "/Volumes/T7/m", False),
        ("darwin", "/Volumes/models/m", True),
        ("darwin", "/Volumes/GoogleDrive/My Drive/m", True),
        *(("win32", path, False) for path in (r"C:\My Drive\m", r"\\?\C:\m", r"E:\m")),
        *(("win32", path, True) for path in (r"z:\m", r"\\?\Z:\m", r"G:\My Drive\m", r"R:\m")),
        *(("win32", path, True) for path in (r"\\nas\models\m", r"\\?\UNC\nas\models\m")),
    ],
)
def test_which_mounts_are_remote(platform, path, is_remote):
    table = [Partition(*line) for line in TABLES[platform]]
    assert find_mount(path, table, platform).is_remote == is_remote


def test_a_local_folder_of_links_into_a_mount_is_remote(stream, drive, tmp_path, caplog):
    (links := tmp_path / "links").mkdir()
    for path in drive.iterdir():
        (links / path.name).symlink_to(path)
    stream(links)
    assert "again for every token" in caplog.text


def test_a_fault_of_a_local_disk_is_not_retried(stream, copy, monkeypatch, caplog):
    model = stream(copy)
    fail_calls(monkeypatch, "preadv", [errno.EIO] * 1000)
    with pytest.raises(LayerfeedError, match="Check the disk"):
        model(IDS)
    assert model.feed.stats().retries == 0
    assert "every token" not in caplog.text


def test_a_fault_that_lasts_names_the_mount(share, monkeypatch):
    monkeypatch.setenv("LAYERFEED_RETRY_SECONDS", "0")
    fail_calls(monkeypatch, "preadv", [errno.EIO] * 1000)
    with pytest.raises(LayerfeedError, match=r"fuse.rclone mount at .*Input/output.*RETRY_SECONDS"):
        with_store(share, lambda store, file: read_bytes(store, file, 0, 10))


def test_a_read_that_hangs_is_left_behind_and_writes_nothing(share, monkeypatch):
    monkeypatch.setenv("LAYERFEED_RETRY_SECONDS", "0")
    real, released, stuck = os.preadv, threading.Event(), []

    def hang(*args):
        stuck.append(threading.current_thread())
        released.wait()
        return real(*args)

    monkeypatch.setattr(os, "preadv", hang)
    buffer = memoryview(bytearray(1000))
    try:
        with pytest.raises(LayerfeedError, match="timed out"):
            with_store(share, lambda store, file: store.read_into(file, 1, buffer))
    finally:
        released.set()
    for thread in stuck:
        thread.join()
    assert len(stuck) >= 2
    assert not any(buffer)


def test_a_read_resumes_after_a_remount_and_a_new_file_is_refused(share, monkeypatch):
    async def test(store, file):
        assert await read_bytes(store, file, 5, 10) == DATA[5:15]
        remount(share)
        fail_calls(monkeypatch, "preadv", [errno.ENOTCONN], lambda _, __, offset: offset > 0)
        assert await read_bytes(store, file, 0, file.size) == DATA
        assert store.retries == 1
        (share / "data").write_bytes(DATA[::-1])
        os.utime(share / "data", (2e9, 2e9))
        with pytest.raises(LayerfeedError, match="changed after"):
            await read_bytes(store, file, 0, file.size)

    with_store(share, test)


def test_reads_through_fuse_are_buffered_and_share_no_handle(share, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    real, together, flags = os.preadv, threading.Barrier(3), {}

    def preadv(fd, *args):
        flags[fd] = fcntl.fcntl(fd, fcntl.F_GETFL)
        together.wait()
        return real(fd, *args)

    async def test(store, file):
        for _ in range(2):
            await asyncio.gather(*(read_bytes(store, file, at, 9999) for at in (0, 20_000, 50_000)))

    monkeypatch.setattr(os, "preadv", preadv)
    with_store(share, test)
    assert [each & getattr(os, "O_DIRECT", 0) for each in flags.values()] == [0, 0, 0]


def test_adjacent_reads_through_fuse_go_in_order_on_one_handle(share, monkeypatch):
    real, calls = os.preadv, []

    def preadv(fd, buffers, offset):
        calls.append((fd, offset))
        return real(fd, buffers, offset)

    async def test(store, file):
        return await asyncio.gather(*(read_bytes(store, file, at, 100_000) for at in offsets))

    offsets = range(0, 2_000_000, 100_000)
    monkeypatch.setattr(os, "preadv", preadv)
    assert b"".join(with_store(share, test)) == DATA[:2_000_000]
    assert calls == [(calls[0][0], offset) for offset in offsets]


def test_one_relative_path_in_two_folders_does_not_share_a_cache(stream, tmp_path, monkeypatch):
    pretend_mounted(monkeypatch, tmp_path / "nfs", "nfs")
    for seed in (0, 1):
        folder = write_llama(tmp_path / "nfs" / str(seed), seed=seed)
        os.utime(folder / "model.safetensors", (2e9, 2e9))
        monkeypatch.chdir(folder)
        assert_right(stream(Path(), disk_cache="1GB", cache_dir=tmp_path / "cache"), folder)


def test_a_cache_that_cannot_help_says_so(stream, drive, caplog):
    os.utime(weight_files(drive)[0], (0, 0))
    stream(drive, disk_cache="1GB", cache_dir=drive / "cache")
    assert f"disk_cache cannot keep {weight_files(drive)[0].name}" in caplog.text
    assert "Pass a cache_dir on a local disk" in caplog.text


@pytest.mark.parametrize("begun_by", ["fuse.gcsfuse", "exfat", "the first release"])
def test_an_unfinished_pack_resumes(stream, copy, tmp_path, monkeypatch, begun_by):
    pretend_mounted(monkeypatch, copy, "nfs" if begun_by == "the first release" else begun_by)
    pack(copy, packed := tmp_path / "packed")
    manifest = json.loads((packed / "layerfeed-pack.json").read_text())
    job = manifest["source"]
    if begun_by == "the first release":
        found = {name: (copy / name).stat() for name in [*manifest["packed"], *manifest["plain"]]}
        files = [
            (n, s.st_size, f"{s.st_ino}-{s.st_size}-{s.st_mtime_ns}") for n, s in found.items()
        ]
        job = hashlib.sha256(json.dumps(sorted(files)).encode()).hexdigest()
    else:
        remount(copy)
    journal = {"format": "layerfeed-unfinished", "version": 1, "job": f"pack {job}"}
    (packed / "layerfeed-unfinished.json").write_text(json.dumps(journal))
    (packed / "layerfeed-pack.json").unlink()
    kept, *lost = sorted(packed.glob("*.lfz"))
    for path in lost:
        path.unlink()
    os.utime(kept, (1, 1))
    pack(copy, packed)
    assert kept.stat().st_mtime == 1
    assert_right(stream(packed), copy)


def test_windows_does_without_fstat(tmp_path, monkeypatch):
    (tmp_path / "data").write_bytes(DATA)
    monkeypatch.setattr(
        "layerfeed.storage.backends.direct_io.sys", SimpleNamespace(platform="win32")
    )

    async def test(store, file):
        with monkeypatch.context() as patch:
            fail_calls(patch, "fstat", [errno.EINVAL] * 10)
            assert await read_bytes(store, file, 3, 4) == DATA[3:7]
            os.utime(tmp_path / "data", (2e9, 2e9))
            with pytest.raises(LayerfeedError, match="changed after"):
                await read_bytes(store, file, 3, 4)

    with_store(tmp_path, test)


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("file:///C:/models", r"C:\models"),
        ("file://C:/models", r"C:\models"),
        ("file://localhost/c%3A/models", r"C:\models"),
        (r"file:///C:\models", r"C:\models"),
        ("file:////nas/share/models", r"\\nas\share\models"),
    ],
)
def test_a_file_url_on_windows(url, path):
    assert PureWindowsPath(path_in(url, "win32")) == PureWindowsPath(path)


def test_a_file_url_with_a_host(stream, tiny, monkeypatch):
    assert_right(stream(f"file://localhost{tiny}"), tiny)
    # Here //dev/shm is a path too, so it can play the part of \\dev\shm.
    monkeypatch.setattr("layerfeed.storage.registry.sys", SimpleNamespace(platform="win32"))
    assert_right(stream(f"file:/{tiny}"), tiny)
