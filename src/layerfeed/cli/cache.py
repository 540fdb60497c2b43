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
    from layerfeed.storage.cache.folder import CachedFile

SUMMARY = "list or clear the disk cache"
EXAMPLE = "layerfeed cache clear s3://my-models/llama-70b"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    parser.add_argument("source", nargs="?", metavar="SOURCE", default=None, help="this one alone")
    parser.add_argument("--cache-dir", metavar="DIR", help=arguments.CACHE_DIR_HELP)


def run(action: str, source: str | None, cache_dir: str | None = None) -> None:
    from layerfeed.storage.cache.folder import CacheFolder

    folder = CacheFolder(cache_dir)
    files = folder.scan()
    if source is not None:
        label = redact(source)
        files = [file for file in files if file.source.rstrip("/") == label.rstrip("/")]
        if not files:
            raise OptionError(f"Nothing of {label} is cached. `layerfeed cache` lists what is.")
    total = _disk_use(files)
    if action == "list":
        _print_sources(files)
        print(f"{total:>9}  in {folder.path}")
        return
    if files:
        with folder.locked():
            for file in files:
                folder.remove(file)
            folder.recount()
    print(f"Removed {total} from {folder.path}")


def _print_sources(files: "list[CachedFile]") -> None:
    """Print a line for each source, beginning with the one that was used last."""
    by_source: defaultdict[str, list[CachedFile]] = defaultdict(list)
    for file in reversed(files):
        by_source[file.source].append(file)
    for name, its_files in by_source.items():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(its_files[0].last_used))
        print(f"{_disk_use(its_files):>9}  {used}  {name}")


def _disk_use(files: "list[CachedFile]") -> str:
    return format_size(sum(file.disk_use for file in files))
