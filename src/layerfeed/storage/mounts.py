"""Which file system a path lies on, and whether that is across a network."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import NamedTuple

import psutil

_NETWORK = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "davfs", "afs", "coda"),
    *("lustre", "gpfs", "beegfs", "wekafs", "ceph", "glusterfs", "panfs", "pvfs2", "gcsfuse"),
}
# Most FUSE file systems front a service, and Mountpoint's does not give its name. So those that
# front a disk are the ones listed.
_FUSE_ON_A_DISK = {
    *("fuse-overlayfs", "unionfs", "mergerfs", "shfs", "bindfs", "squashfuse", "portal"),
    *("gocryptfs", "encfs", "cryfs", "ntfs-3g", "exfat", "grpcfuse", "osxfs", "vmhgfs-fuse"),
}
_FAT = {"vfat", "msdos", "exfat", "fat", "fat32"}
_TOP_OF_GOOGLE_DRIVE = {"my drive", "shared drives", ".shortcut-targets-by-id"}


class Partition(NamedTuple):
    """A line of the system's table of mounts, as psutil gives it."""

    device: str
    mountpoint: str
    fstype: str
    opts: str


class Mount(NamedTuple):
    """A mounted file system. `kind` is the system's name for its type, in lower case."""

    point: str
    kind: str
    is_remote: bool
    device: str = ""

    @property
    def is_fuse(self) -> bool:
        return "fuse" in self.kind

    @property
    def keeps_inodes(self) -> bool:
        """Whether a file has the same number after a remount. The others make numbers up."""
        return not (self.is_remote or self.is_fuse or self.kind in _FAT)


def mount_of(path: str | os.PathLike[str]) -> Mount:
    """The mount that holds a path, after its links are followed. The path need not exist."""
    try:
        table = [Partition(*line[:4]) for line in psutil.disk_partitions(all=True)]
    except OSError:  # Some sandboxes hide the table.
        table = []
    return find_mount(os.path.realpath(path), table, sys.platform)


def find_mount(real_path: str, table: Iterable[Partition], platform: str) -> Mount:
    """Look a path up in a table of mounts. One that is in none counts as on a local disk."""
    flavour: type[PurePath] = PurePosixPath
    if platform == "win32":
        flavour = PureWindowsPath
        real_path = real_path.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\")
    path = flavour(real_path)
    if path.drive.startswith("\\\\"):
        return Mount(path.drive, "smb", is_remote=True)
    above = [line for line in table if path.is_relative_to(line.mountpoint)]
    if not above:
        return Mount(path.anchor, "", is_remote=False)
    # Of two mounts at one point, the later hides the earlier.
    line = max(reversed(above), key=lambda line: len(line.mountpoint))
    is_remote = _is_remote(line, path, platform)
    return Mount(line.mountpoint, line.fstype.lower(), is_remote, line.device)


def _is_remote(line: Partition, path: PurePath, platform: str) -> bool:
    kind = line.fstype.lower()
    options = line.opts.split(",")
    if platform == "win32" and ("remote" in options or _is_google_drive(line, path)):
        return True
    if platform == "darwin" and "local" not in options:
        return True
    if "fuse" in kind:
        has_a_disk = line.device.startswith("/dev/") and line.device != "/dev/fuse"
        return not has_a_disk and kind.removeprefix("fuse.") not in {"fuseblk", *_FUSE_ON_A_DISK}
    return kind in _NETWORK


def _is_google_drive(line: Partition, path: PurePath) -> bool:
    """On Windows it poses as a fixed FAT32 disk, so its folders have to give it away."""
    if line.fstype != "FAT32":
        return False
    top = "".join(path.parts[1:2]).lower()
    # The names of the other folders are translated.
    return top in _TOP_OF_GOOGLE_DRIVE or Path(line.mountpoint, ".shortcut-targets-by-id").is_dir()
