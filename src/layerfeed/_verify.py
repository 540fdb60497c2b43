"""`layerfeed verify`."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any

from layerfeed._errors import CheckpointError, UnsupportedError
from layerfeed._options import parse_options
from layerfeed._pack import checkpoint_files
from layerfeed._sizes import format_size
from layerfeed.models.opening import open_skeleton
from layerfeed.models.side_files import open_source
from layerfeed.pipeline.progress import byte_bar
from layerfeed.storage._packing import read_plain, stream_file
from layerfeed.storage._protocol import FileInfo
from layerfeed.storage._source import Source


def verify(source: str, **options: Any) -> None:
    location, settings = parse_options(source, options)
    with contextlib.ExitStack() as cleanup:
        opened, side_files = open_source(location, cleanup)
        checkpoint, plain = checkpoint_files(opened, side_files, warn=False)
        if opened.packed:
            for name in opened.packed.manifest.plain:
                read_plain(opened, opened.loop.run(opened.files.stat(name)))
        side_files.fetch(
            file.name for file in plain if file.name.endswith(("config.json", "tokenizer.json"))
        )
        try:
            shapes = f"fit {type(open_skeleton(opened, side_files, settings)).__name__}"
        except UnsupportedError as error:
            shapes = f"were not compared with the config. {error}".rstrip(".")
        size = sum(file.size for file in checkpoint.files)
        with byte_bar("verifying", size, enabled=settings.progress) as bar:
            summed = [_read_through(opened, file, bar.update) for file in checkpoint.files]
    print(f"{location}: OK. {len(checkpoint.tensors):,} tensors, {format_size(size)}.")
    print(f"The shapes {shapes}.")
    if opened.packed or any(summed):
        print(f"Every byte was read, and the checksums of {sum(summed)} weight file(s) match.")
    else:
        print("Every byte was read. The files have no checksums, so altered values would not show.")


def _read_through(source: Source, file: FileInfo, advance: Callable[[int], object]) -> bool:
    """Return whether there was a checksum to check."""
    expected = getattr(source.loop.store.inner, "sha256", {}).get(file.name)
    digest = hashlib.sha256()
    for piece in stream_file(source, file):
        if expected:
            digest.update(piece)
        advance(len(piece))
    if expected and digest.hexdigest() != expected:
        raise CheckpointError(
            f"{file.name} does not have the SHA-256 that the Hub lists. "
            "Check any mirror or proxy on the way."
        )
    return bool(expected) or source.is_packed(file)
