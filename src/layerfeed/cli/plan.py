"""`layerfeed plan`."""

import json
from argparse import SUPPRESS, ArgumentParser
from dataclasses import asdict
from typing import Any

from layerfeed.cli import arguments

SUMMARY = "estimate memory, traffic and speed, or price a job"
EXAMPLE = "layerfeed plan HuggingFaceTB/SmolLM2-1.7B-Instruct --host-memory 1GB"


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--json", dest="as_json", action="store_true", help="print it as JSON")
    # Before --rows came, this was short for --revision.
    parser.add_argument("--r", dest="revision", help=SUPPRESS)
    add = parser.add_argument_group("a batch job to price").add_argument
    add("--rows", type=arguments.count, metavar="N", help="default: 1")
    add("--prompt-tokens", type=arguments.count, metavar="N", help="in each row (default: 100)")
    add("--new-tokens", type=arguments.count, metavar="N", help="in each row (default: 100)")
    arguments.add_model(parser)
    arguments.add_draft(parser)
    arguments.add_trust_remote_code(parser)


def run(source: str, *, as_json: bool = False, **options: Any) -> None:
    from layerfeed.api.planning import plan

    result = plan(source, **options)
    print(json.dumps(asdict(result), indent=2) if as_json else result)
