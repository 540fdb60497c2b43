"""`layerfeed cache`."""

import time
from collections import defaultdict

from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size
from layerfeed.storage.cache.folder import CachedFile, CacheFolder
from layerfeed.storage.urls import redact


def manage_cache(action: str, source: str | None, cache_dir: str | None = None) -> None:
    folder = CacheFolder(cache_dir)
    files = folder.scan()
    if source is not None:
        files = [file for file in files if file.source.rstrip("/") == redact(source).rstrip("/")]
        if not files:
            raise OptionError(
                f"Nothing of {redact(source)} is cached. `layerfeed cache` lists what is."
            )
    total = format_size(sum(file.disk_use for file in files))
    if action == "clear":
        if files:
            with folder.locked():
                for file in files:
                    folder.remove(file)
                folder.recount()
        print(f"Removed {total} from {folder.path}")
        return
    by_source: defaultdict[str, list[CachedFile]] = defaultdict(list)
    for file in reversed(files):
        by_source[file.source].append(file)
    for name, its_files in by_source.items():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(its_files[0].last_used))
        print(f"{format_size(sum(file.disk_use for file in its_files)):>9}  {used}  {name}")
    print(f"{total:>9}  in {folder.path}")
