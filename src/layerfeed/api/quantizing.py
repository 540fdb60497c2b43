"""`layerfeed.quantize`: a smaller, lossy copy of a checkpoint."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from layerfeed.api.copying import open_both
from layerfeed.api.options import parse_options
from layerfeed.common.arguments import check_flag
from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import parse_size
from layerfeed.quantizing.formats.choice import format_named
from layerfeed.quantizing.job import Job
from layerfeed.quantizing.plan import Request

_SOURCE_OPTIONS = {
    *("revision", "subfolder", "token", "hf_token", "use_auth_token", "storage_options"),
    *("cache_dir", "local_files_only", "variant", "use_safetensors", "trust_remote_code"),
}


def quantize(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    format: str = "int4",  # noqa: A002 (it is named after the flag)
    group_size: int | None = None,
    keep_experts: bool = False,
    max_shard_size: int | str | None = None,
    dest_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    **options: Any,
) -> None:
    """Write a quantized copy of a checkpoint, as sharded safetensors with config and tokenizer.

    It is lossy, and logs how far the weights moved. It streams, with no copy of the original. If
    it is interrupted, the same call completes it.

    Args:
        source: Anything that `AutoModel.from_pretrained` takes, but not an adapter alone.
        dest: A new or empty folder, or such a place in a bucket.
        format: "int4", "int8", "fp8" or "nf4". The last needs the extra `bitsandbytes`.
        group_size: How many weights share a scale in "int4". The default is 64 if that fits.
        keep_experts: Leave the experts of a mixture as they are.
        max_shard_size: The size of a file, which is the most that an interruption loses.
        dest_options: fsspec's options for `dest`, as in `pack`.
        progress: Show a bar on stderr. The default is on in a terminal or a notebook.
        **options: `revision`, `subfolder`, `token`, `storage_options`, `variant`,
            `use_safetensors` and `trust_remote_code`, as in `from_pretrained`.
    """
    if unknown := options.keys() - _SOURCE_OPTIONS:
        raise OptionError(f"quantize does not take {', '.join(sorted(unknown))}. Remove it.")
    check_flag("keep_experts", keep_experts)
    request = Request(
        format=format_named(format, group_size),
        keep_experts=bool(keep_experts),
        shard_bytes=parse_size(max_shard_size, "max_shard_size") if max_shard_size else None,
    )
    location, settings = parse_options(source, options | {"device": "cpu", "progress": progress})
    with contextlib.ExitStack() as cleanup:
        opened, side_files, destination = open_both(location, dest, dest_options, cleanup)
        Job(opened, side_files, settings, request).write(destination)
