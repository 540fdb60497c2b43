"""Finding a repository's files in the Hub cache, which huggingface_hub fills and we only read."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants, snapshot_download

from layerfeed.storage.backends.hub.client import Content

COMMIT = re.compile("[0-9a-f]{40}")
_WEIGHTS = (".safetensors", ".bin", ".lfz")


class HubCache:
    """The cache that `cache_dir` names, and then the usual one. All its calls block."""

    def __init__(self, repo: str, cache_dir: str | os.PathLike[str] | None) -> None:
        given = filter(None, [cache_dir, constants.HF_HUB_CACHE])
        self._roots = list(dict.fromkeys(Path(root).expanduser().absolute() for root in given))
        self._repo = repo
        self._name = f"models--{repo.replace('/', '--')}"

    def snapshots(self, revision: str) -> list[Path]:
        """The folders that hold some of a revision's files. The name of each is its commit."""
        found = []
        for root in self._roots:
            # The library's error for a revision that is not cached is an OSError too.
            with contextlib.suppress(OSError):
                # With every file ignored, a folder that holds only some of them will do.
                folder = snapshot_download(
                    self._repo,
                    revision=revision,
                    cache_dir=root,
                    local_files_only=True,
                    ignore_patterns="*",
                )
                found.append(Path(folder))
        return [folder for folder in found if COMMIT.fullmatch(folder.name)]

    def blobs(self, content: Content) -> Iterator[Path]:
        """Where a file with this content would be, whichever commit it was downloaded for."""
        for root in self._roots:
            if content.digest:
                yield root / self._name / "blobs" / content.digest
            if content.xet_hash:  # Shared among repositories.
                yield root / "blobs" / content.xet_hash[:2] / content.xet_hash

    def copies(self, path: str) -> list[tuple[str, Path]]:
        """The commits that have a file of their own at this path, each with that file.

        Where links cannot be made, as on most of Windows and on Google Drive, there are no blobs.
        """
        folders = (root / self._name / "snapshots" for root in self._roots)
        snapshots = [snapshot for folder in folders for snapshot in folder.glob("*")]
        files = {snapshot / path: snapshot.name for snapshot in snapshots}
        own = (file for file in files if os.path.isfile(file) and not file.is_symlink())  # noqa: PTH113
        return [(files[file], file) for file in own if COMMIT.fullmatch(files[file])]


def is_weight_file(name: str) -> bool:
    return name.endswith(_WEIGHTS)


def weight_files_in(folder: Path) -> set[str]:
    """The names of the weight files in a folder of a snapshot."""
    return {path.name for path in folder.glob("*") if is_weight_file(path.name) and path.exists()}
