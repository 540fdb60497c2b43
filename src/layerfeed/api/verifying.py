"""`layerfeed verify`."""

import contextlib
import logging
from typing import Any

from layerfeed.api.options import parse_options
from layerfeed.api.packing import checkpoint_files
from layerfeed.checkpoint.digests import FileCheck, read_plain, stream_file
from layerfeed.checkpoint.source import Source, open_source
from layerfeed.common.errors import CheckpointError, UnsupportedError
from layerfeed.common.progress import byte_bar
from layerfeed.common.sizes import format_size
from layerfeed.models.loading.skeleton import open_skeleton
from layerfeed.storage.protocol import FileInfo

log = logging.getLogger("layerfeed")


def verify(source: str, **options: Any) -> None:
    location, settings = parse_options(source, options)
    with contextlib.ExitStack() as cleanup:
        opened, side_files = open_source(location, cleanup)
        checkpoint, plain = checkpoint_files(
            opened, side_files, settings.variant, settings.use_safetensors, warn=False
        )
        for file in plain:
            _check_plain(opened, file)
        side_files.fetch_for_tokenizer()
        side_files.check_rejections()
        for rejection in dict.fromkeys(side_files.rejections):
            log.warning("%s", rejection)
        side_files.fetch(
            file.name for file in plain if file.name.endswith(("config.json", "tokenizer.json"))
        )
        try:
            shapes = f"fit {type(open_skeleton(opened, side_files, settings)[0]).__name__}"
        except UnsupportedError as error:
            shapes = f"were not compared with the config. {error}".rstrip(".")
        size = sum(file.size for file in checkpoint.files)
        with byte_bar("verifying", size, enabled=settings.progress) as bar:
            for file in checkpoint.files:
                for piece in stream_file(opened, file):
                    bar.update(len(piece))
        summed = [FileCheck(opened, file).has_digest for file in checkpoint.files]
    print(f"{location}: OK. {len(checkpoint.tensors):,} tensors, {format_size(size)}.")
    print(f"The shapes {shapes}.")
    if opened.packed or any(summed):
        print(f"Every byte was read, and the checksums of {sum(summed)} weight file(s) match.")
    else:
        print("Every byte was read. The files have no checksums, so altered values would not show.")


def _check_plain(source: Source, file: FileInfo) -> None:
    if FileCheck(source, file).has_digest or source.packed:
        _, changed = read_plain(source, file)
        if changed:
            raise CheckpointError(
                f"{file.name} is not the file that was packed. To keep an edit, pack this copy to "
                "a new place. Otherwise delete the file, and run the `layerfeed pack` command that "
                "made this copy."
            )
