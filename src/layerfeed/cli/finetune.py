"""`layerfeed finetune`."""

from argparse import ArgumentParser
from typing import Any

from layerfeed.cli import arguments

SUMMARY = "train a LoRA adapter, resumably"
EXAMPLE = "layerfeed finetune HuggingFaceTB/SmolLM2-135M-Instruct -i train.jsonl -o my-adapter"


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_source(parser)
    add = parser.add_argument
    add("-i", "--input", dest="data", required=True, help="JSONL or Parquet: a path or a URL")
    add("-o", "--output", required=True, metavar="ADAPTER", help="a folder or URL, new or begun")
    add("--eval-data", metavar="DATA", help="held-out rows, whose loss is shown after each epoch")
    add("--max-length", type=arguments.count, metavar="N", help="refuse rows of more tokens")
    add("--save-every", type=float, metavar="SECONDS", help="between saves (default: 300)")

    add = parser.add_argument_group("training").add_argument
    add("--rank", type=arguments.count, metavar="R", help="default: 16")
    add("--alpha", type=float, metavar="X", help="default: twice the rank")
    add("--target-modules", nargs="+", metavar="NAME", help="default: the blocks' linear layers")
    add("--dropout", type=float, metavar="X", help="default: 0")
    add("--learning-rate", type=float, metavar="X", help="default: 2e-4")
    add("--epochs", type=arguments.count, metavar="N", help="default: 1")
    add("--rows-per-step", type=arguments.count, metavar="N", help="default: 16")
    add("--seed", type=int, metavar="N", help="default: 0")
    arguments.add_model(parser)
    arguments.add_progress(parser)
    arguments.add_trust_remote_code(parser)


def run(source: str, data: str, output: str, **options: Any) -> None:
    from layerfeed.api.finetuning import finetune

    finetune(source, data, output, **options)
