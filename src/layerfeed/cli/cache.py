"""`layerfeed cache`."""

import time
from argparse import ArgumentParser
from collections import defaultdict
from typing import TYPE_CHECKING

from layerfeed.cli import arguments
from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size
from layerfeed.storage.urls import redact

if TYPE_CHECKING:
    from layerfeed.storage.cache.copies import Copy, CopyFolder
    from layerfeed.storage.cache.folder import CachedFile, CacheFolder

SUMMARY = "list or clear the disk cache and the quantized copies"
EXAMPLE = "layerfeed cache clear s3://my-models/llama-70b"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    parser.add_argument("source", nargs="?", metavar="SOURCE", default=None, help="this one alone")
    parser.add_argument("--cache-dir", metavar="DIR", help=arguments.CACHE_DIR_HELP)


def run(action: str, source: str | None, cache_dir: str | None = None) -> None:
    from layerfeed.storage.cache.copies import CopyFolder, Names
    from layerfeed.storage.cache.folder import CacheFolder

    folder = CacheFolder(cache_dir)
    copy_folder = CopyFolder(cache_dir)
    files = folder.scan()
    copies = copy_folder.scan()
    if source is not None:
        label = redact(source)
        files = [file for file in files if file.source.rstrip("/") == label.rstrip("/")]
        copies = [copy for copy in copies if copy.about.source in Names.of(source)]
        if not (files or copies):
            raise OptionError(f"Nothing of {label} is cached. `layerfeed cache` lists what is.")
    if files or not copies:
        (_list_files if action == "list" else _clear_files)(folder, files)
    if copies:
        (_list_copies if action == "list" else _clear_copies)(copy_folder, copies)


def _list_files(folder: "CacheFolder", files: "list[CachedFile]") -> None:
    """Print a line for each source, beginning with the one that was used last."""
    by_source: defaultdict[str, list[CachedFile]] = defaultdict(list)
    for file in reversed(files):
        by_source[file.source].append(file)
    for name, its_files in by_source.items():
        _print_line(_disk_use(its_files), its_files[0].last_used, name)
    print(f"{_disk_use(files):>9}  in {folder.path}")


def _clear_files(folder: "CacheFolder", files: "list[CachedFile]") -> None:
    if files:
        with folder.locked():
            for file in files:
                folder.remove(file)
            folder.recount()
    print(f"Removed {_disk_use(files)} from {folder.path}")


def _list_copies(folder: "CopyFolder", copies: "list[Copy]") -> None:
    for copy in reversed(copies):
        state = copy.about.format + ("" if copy.is_finished else ", unfinished")
        _print_line(format_size(copy.size), copy.last_used, f"{copy.about.source} ({state})")
    print(f"{_size_of(copies):>9}  in {folder.path}")


def _clear_copies(folder: "CopyFolder", copies: "list[Copy]") -> None:
    for copy in copies:
        folder.remove(copy)
    print(f"Removed {_size_of(copies)} from {folder.path}")


def _print_line(size: str, last_used: float, name: str) -> None:
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(last_used))
    print(f"{size:>9}  {used}  {name}")


def _disk_use(files: "list[CachedFile]") -> str:
    return format_size(sum(file.disk_use for file in files))


def _size_of(copies: "list[Copy]") -> str:
    return format_size(sum(copy.size for copy in copies))
