"""`layerfeed pack`."""

import sys
from argparse import ArgumentParser
from typing import Any

from layerfeed.cli import arguments
from layerfeed.common.sizes import format_size

SUMMARY = "write a lossless compressed copy"
EXAMPLE = "layerfeed pack HuggingFaceTB/SmolLM2-135M-Instruct smollm2-packed"


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_source(parser)
    arguments.add_dest(parser)
    parser.add_argument("--unpack", action="store_true", help="restore the original files")
    arguments.add_progress(parser)


def run(source: str, dest: str, **options: Any) -> None:
    from layerfeed.api.packing import write_copy

    copy = write_copy(source, dest, **options)
    stored = format_size(copy.stored_bytes)
    whole = format_size(copy.checkpoint_bytes)
    share = copy.stored_bytes / copy.checkpoint_bytes
    print(f"{copy.label}: {stored}, {share:.1%} of the {whole} checkpoint", file=sys.stderr)
