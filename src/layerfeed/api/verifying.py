"""Reading a whole checkpoint to find damage, for `layerfeed verify`."""

import contextlib
import logging
import os
from dataclasses import dataclass
from typing import Any

from layerfeed.api.options import parse_options
from layerfeed.checkpoint.contents import checkpoint_files
from layerfeed.checkpoint.digests import FileCheck, read_plain, stream_file
from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source, open_source
from layerfeed.common.errors import CheckpointError, UnsupportedError
from layerfeed.common.progress import byte_bar
from layerfeed.models.loading.skeleton import open_skeleton
from layerfeed.storage.protocol import FileInfo

log = logging.getLogger("layerfeed")


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What was checked in a checkpoint that showed no fault.

    The shapes fit `model_class`. If that is None, `why_not_compared` gives the reason.
    """

    source: str
    tensors: int
    weight_bytes: int
    model_class: str | None
    why_not_compared: str
    is_packed: bool
    files_with_checksums: int


def verify(source: str | os.PathLike[str], **options: Any) -> Verification:
    """Read every byte of a checkpoint, and raise `LayerfeedError` at the first fault."""
    location, settings = parse_options(source, options)
    with contextlib.ExitStack() as cleanup:
        opened, side_files = open_source(location, cleanup)
        checkpoint, small_files = checkpoint_files(
            opened, side_files, settings.variant, settings.use_safetensors, warn=False
        )
        _check_small_files(opened, side_files, small_files)

        model_class = None
        why_not_compared = ""
        try:
            model_class = type(open_skeleton(opened, side_files, settings).model).__name__
        except UnsupportedError as error:
            why_not_compared = str(error)

        size = sum(file.size for file in checkpoint.files)
        with byte_bar("verifying", size, enabled=settings.progress) as bar:
            for file in checkpoint.files:
                for piece in stream_file(opened, file):
                    bar.update(len(piece))
        with_checksums = sum(FileCheck(opened, file).has_digest for file in checkpoint.files)
    return Verification(
        source=str(location),
        tensors=len(checkpoint.tensors),
        weight_bytes=size,
        model_class=model_class,
        why_not_compared=why_not_compared,
        is_packed=opened.packed is not None,
        files_with_checksums=with_checksums,
    )


def _check_small_files(source: Source, side_files: SideFiles, files: list[FileInfo]) -> None:
    """Compare them with their checksums, and see that those which loading parses are sound."""
    for file in files:
        _check_digest(source, file)
    side_files.fetch_for_tokenizer()
    side_files.check_rejections()
    for rejection in dict.fromkeys(side_files.rejections):
        log.warning("%s", rejection)
    parsed = [file.name for file in files if file.name.endswith(("config.json", "tokenizer.json"))]
    side_files.fetch(parsed)


def _check_digest(source: Source, file: FileInfo) -> None:
    if FileCheck(source, file).has_digest or source.packed:
        _, changed = read_plain(source, file)
        if changed:
            raise CheckpointError(
                f"{file.name} is not the file that was packed. To keep an edit, pack this copy to "
                "a new place. Otherwise delete the file, and run the `layerfeed pack` command that "
                "made this copy."
            )
