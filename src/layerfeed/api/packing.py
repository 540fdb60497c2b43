"""`layerfeed pack` and `layerfeed.pack`."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from layerfeed.checkpoint.file_names import weight_file_names
from layerfeed.checkpoint.index import Checkpoint, read_checkpoint, read_config
from layerfeed.checkpoint.json_files import MAX_JSON_BYTES
from layerfeed.checkpoint.packing import writer
from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source, open_source
from layerfeed.common.errors import CheckpointError, DeniedError, OptionError
from layerfeed.common.progress import byte_bar, wants_progress
from layerfeed.common.sizes import format_size
from layerfeed.storage.backends.local import LocalStore
from layerfeed.storage.destination import Destination
from layerfeed.storage.files import check_relative, for_each, stat_if_present
from layerfeed.storage.location import Location
from layerfeed.storage.protocol import FileInfo

log = logging.getLogger("layerfeed")
_OTHER_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|onnx_data|h5|msgpack|ot|tflite|npz|lfz)$"
    r"|\.(safetensors|bin)\.index\.|^layerfeed-"
)


def pack(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    unpack: bool = False,
    dest_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    **options: Any,
) -> None:
    """Write a lossless compressed copy of a checkpoint, which opens as the original does.

    It streams, with no local copy. If it is interrupted, the same call completes it. On a
    finished copy, the same call checks and repairs it.

    Args:
        source: Anything that `AutoModel.from_pretrained` takes.
        dest: A new or empty folder, or such a place in a bucket.
        unpack: Restore the original files from a packed `source` instead.
        dest_options: fsspec's options for `dest`. The default is `storage_options`, unless the
            source is a URL of another scheme.
        progress: Show a bar on stderr. The default is on in a terminal or a notebook.
        **options: `revision`, `subfolder`, `token`, `storage_options`, `variant` and
            `use_safetensors`, as in `from_pretrained`.
    """
    _copy(source, dest, unpack=unpack, dest_options=dest_options, progress=progress, **options)


def pack_and_report(source: str, dest: str, **options: Any) -> None:
    size, written = _copy(source, dest, **options)
    stored = sum(written.sizes.values())
    summary = f"{format_size(stored)}, {stored / size:.1%} of the {format_size(size)} checkpoint"
    print(f"{written.label}: {summary}", file=sys.stderr)


def _copy(
    origin: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    unpack: bool = False,
    dest_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    variant: str | None = None,
    use_safetensors: bool | None = None,
    **options: Any,
) -> tuple[int, Destination]:
    location = Location.take_from(origin, options)
    if options:
        raise OptionError(f"pack does not take {', '.join(options)}. Remove it.")
    if not isinstance(dest, str | os.PathLike):
        raise OptionError(f"dest is a {type(dest).__name__}. Give a path or a URL.")
    if not isinstance(dest_options, Mapping | None):
        raise OptionError("dest_options must be a dict.")
    for name, flag in {"unpack": unpack, "use_safetensors": use_safetensors}.items():
        if flag not in (True, False, None):
            raise OptionError(f"{name}={flag!r} must be True or False.")
    if dest_options is None:
        schemes = {_scheme(url) for url in (origin, dest)}
        dest_options = location.storage_options if len(schemes - {""}) == 1 else {}
    with contextlib.ExitStack() as cleanup:
        destination = Destination(dest, dest_options)
        cleanup.callback(destination.close)
        source, side_files = open_source(location, cleanup)
        _refuse_inside(source, destination)
        destination.look()
        if unpack:
            files = _packed_files(source)
        else:
            checkpoint, plain = checkpoint_files(source, side_files, variant, use_safetensors)
            files = [*checkpoint.files, *plain]
        size = sum(file.size for file in files)
        label = "unpacking" if unpack else "packing"
        with byte_bar(label, size, enabled=wants_progress(progress)) as bar:
            if unpack:
                writer.unpack(source, files, destination, bar.update)
            else:
                writer.pack(source, checkpoint, plain, destination, bar.update)
        destination.look()
    return size, destination


def _scheme(url: str | os.PathLike[str]) -> str:
    scheme = os.fspath(url).rpartition("://")[0].lower()
    return "s3" if scheme == "s3a" else scheme


def checkpoint_files(
    source: Source,
    side_files: SideFiles,
    variant: str | None = None,
    use_safetensors: bool | None = None,
    *,
    warn: bool = True,
) -> tuple[Checkpoint, list[FileInfo]]:
    """The weights, and the small files that belong with them."""
    loop, store = source.loop, source.files
    config = loop.run(read_config(store, loop.label))
    weight_names = weight_file_names(config, variant, use_safetensors)
    checkpoint = loop.run(read_checkpoint(store, loop.label, weight_names))
    if checkpoint.absent:
        raise CheckpointError(
            f"{loop.label} lacks {min(checkpoint.absent.values())}, which its index names. "
            "Restore it, or take its tensors out of the index."
        )
    if (names := _listing(source)) is None:
        if warn:
            log.warning("%s cannot be listed, so only the usual small files are found.", loop.label)
        side_files.fetch(["config.json", "generation_config.json"])
        side_files.fetch_for_tokenizer()
        side_files.fetch_code(config.get("auto_map") or {})
        side_files.fetch_tokenizer_code()
        names = side_files.names()
        for rejection in side_files.rejections if warn else ():
            log.warning("Left out: %s", rejection)
    weights = {file.name for file in checkpoint.files}
    others = sorted(name for name in set(names) - weights if not re.search(r"(^|/)\..*/", name))
    small = [name for name in others if _travels(name)]
    found = loop.run(for_each(small, lambda name: stat_if_present(store, name)))
    plain = [file for file in found if file and file.size <= MAX_JSON_BYTES]
    if warn and (left_out := sorted(set(others) - {file.name for file in plain})):
        shown = [name if name.isprintable() else repr(name) for name in left_out[:8]]
        more = f" and {len(left_out) - 8} more" if len(left_out) > 8 else ""
        log.warning("Left out, as no part of the checkpoint: %s%s.", ", ".join(shown), more)
    return checkpoint, plain


def _listing(source: Source) -> list[str] | None:
    """None if the store cannot or may not list. Any other failure must not cost files."""
    try:
        names = source.loop.run(source.files.list())
    except (NotImplementedError, DeniedError):
        return None
    return names if "config.json" in names else None  # fsspec turns some failures into no files.


def _travels(name: str) -> bool:
    """Hidden files may hold secrets, and the manifest's reader refuses some names."""
    if re.search(r"(^|/)\.", name) or _OTHER_WEIGHTS.search(name):
        return False
    try:
        return check_relative(name, "The source") == name
    except CheckpointError:
        return False


def _packed_files(source: Source) -> list[FileInfo]:
    if not source.packed:
        raise OptionError(f"{source.loop.label} is not a packed model, or not a finished one.")
    return source.loop.run(for_each(source.loop.run(source.packed.list()), source.packed.stat))


def _refuse_inside(source: Source, destination: Destination) -> None:
    store = source.loop.store.inner
    if isinstance(store, LocalStore) and destination.local:
        inside = destination.local.is_relative_to(store.folder.resolve())
    else:
        inside = destination.lies_in(source.loop.label)
    if inside:
        raise OptionError(
            f"{destination.label} is inside the source, which is never changed. Give another place."
        )
