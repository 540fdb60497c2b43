"""`layerfeed quantize`."""

from argparse import ArgumentParser
from typing import Any

from layerfeed.cli import arguments

SUMMARY = "write a smaller, lossy copy"
EXAMPLE = "layerfeed quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-int4"


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_source(parser)
    arguments.add_dest(parser)
    add = parser.add_argument
    add("--format", choices=("int4", "int8", "fp8", "nf4"), help="default: int4")
    add("--group-size", type=arguments.count, metavar="N", help="for int4; default: 64 if it fits")
    add("--keep-experts", action="store_true", help="leave a mixture's experts as they are")
    add("--max-shard-size", metavar="SIZE", help='the size of a file, such as "2GB"')
    arguments.add_progress(parser)
    arguments.add_trust_remote_code(parser)


def run(source: str, dest: str, **options: Any) -> None:
    from layerfeed.api.quantizing import quantize

    quantize(source, dest, **options)
