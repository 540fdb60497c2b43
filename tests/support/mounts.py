"""A folder that the system's table shows as a mount, since a real one would need root."""

import shutil

import psutil


def pretend_mounted(monkeypatch, folder, kind):
    table = [*psutil.disk_partitions(all=True), ("server:/export", str(folder), kind, "rw")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: table)


def remount(folder):
    """Give every file a new inode, and keep its times."""
    old = folder.rename(folder.with_name("unmounted"))
    shutil.copytree(old, folder)
    shutil.rmtree(old)
