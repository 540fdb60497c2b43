"""`layerfeed verify`."""

from argparse import ArgumentParser
from typing import Any

from layerfeed.cli import arguments
from layerfeed.common.sizes import format_size

SUMMARY = "read and check a whole checkpoint"
EXAMPLE = "layerfeed verify HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_source(parser)
    arguments.add_progress(parser)
    arguments.add_trust_remote_code(parser)


def run(source: str, **options: Any) -> None:
    from layerfeed.api.verifying import verify

    found = verify(source, **options)
    print(f"{found.source}: OK. {found.tensors:,} tensors, {format_size(found.weight_bytes)}.")
    if found.model_class:
        print(f"The shapes fit {found.model_class}.")
    else:
        reason = found.why_not_compared.rstrip(".")
        print(f"The shapes were not compared with the config. {reason}.")
    matching = found.files_with_checksums
    if found.is_packed or matching:
        print(f"Every byte was read, and the checksums of {matching} weight file(s) match.")
    else:
        print("Every byte was read. The files have no checksums, so altered values would not show.")
