"""`layerfeed plan`."""

import json
from argparse import ArgumentParser
from dataclasses import asdict
from typing import Any

from layerfeed.cli import arguments

SUMMARY = "estimate memory, traffic and speed"
EXAMPLE = "layerfeed plan HuggingFaceTB/SmolLM2-1.7B-Instruct --host-memory 1GB"


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--json", dest="as_json", action="store_true", help="print it as JSON")
    arguments.add_model(parser)
    arguments.add_draft(parser)
    arguments.add_trust_remote_code(parser)


def run(source: str, *, as_json: bool = False, **options: Any) -> None:
    from layerfeed.api.planning import plan

    result = plan(source, **options)
    print(json.dumps(asdict(result), indent=2) if as_json else result)
