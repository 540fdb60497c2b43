"""The command line. It imports torch only once the arguments have parsed."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from layerfeed import __version__
from layerfeed.common.errors import LayerfeedError
from layerfeed.storage.urls import redact

_CACHE_DIR_HELP = "default: layerfeed in the user's cache folder"
_SIZE_HELP = 'bytes, "4GB", "512MiB", "auto" (the default) or "min"'


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    debug = options.pop("debug")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("layerfeed: %(message)s"))
    log = logging.getLogger("layerfeed")
    log.addHandler(handler)
    log.setLevel(logging.INFO if debug else logging.WARNING)
    try:
        options.pop("run")(**options)
    except KeyboardInterrupt:
        print("\nlayerfeed: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As with `| head`. Python would fail again flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if debug:
            raise
        message = str(error)
        if not isinstance(error, LayerfeedError):
            message = f"{type(error).__name__}: {redact(message)} (--debug shows the traceback)"
        print(f"layerfeed: error: {message}", file=sys.stderr)
        return 1
    finally:
        log.removeHandler(handler)
    return 0


def _lazily(module: str, function: str) -> Callable[..., None]:
    return lambda **options: getattr(import_module(f"layerfeed.{module}"), function)(**options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="layerfeed",
        description="Run Hugging Face models larger than the GPU, the RAM or the disk.",
    )
    parser.add_argument("--version", action="version", version=f"layerfeed {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        # An option that is not given is left out, so that the library's default applies.
        sub = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        sub.set_defaults(run=run, debug=False)
        sub.add_argument("--debug", action="store_true", help="show retries and tracebacks")
        return sub

    generate = command(
        "generate", _lazily("cli.generate", "generate"), "continue a prompt, token by token"
    )
    _add_source(generate)
    generate.add_argument("prompt", metavar="PROMPT", help='the text, or "-" for standard input')
    _add_generation(generate)
    _add_model(generate)
    generate.add_argument("--trace", metavar="FILE", help="write a timeline for ui.perfetto.dev")

    batch = command(
        "batch",
        _lazily("batch.jobs.job", "run_batch"),
        "run a file of OpenAI Batch requests, resumably",
    )
    _add_source(batch)
    add = partial(batch.add_argument, required=True)
    add("-i", "--input", dest="input_url", metavar="IN", help="a JSONL file or URL")
    add("-o", "--output", dest="output_url", metavar="OUT", help="a file or URL to write or resume")
    batch.add_argument(
        "--max-active", type=_COUNT, metavar="N", help="rows in flight (default: 1024)"
    )
    _add_model(batch)

    plan = command(
        "plan", _lazily("api.planning", "print_plan"), "estimate memory, traffic and speed"
    )
    _add_source(plan)
    plan.add_argument("--json", dest="as_json", action="store_true", help="print it as JSON")
    _add_model(plan)

    pack = command(
        "pack", _lazily("api.packing", "pack_and_report"), "write a lossless compressed copy"
    )
    _add_source(pack)
    pack.add_argument("dest", metavar="DEST", help="a new folder, or s3://… or another URL")
    pack.add_argument("--unpack", action="store_true", help="restore the original files")
    pack.add_argument("--dest-options", type=_json_object, metavar="JSON", help="for DEST's store")

    verify = command("verify", _lazily("api.verifying", "verify"), "read and check a whole checkpoint")
    _add_source(verify)
    for sub in (generate, batch, plan):
        sub.add_argument(
            "--draft", metavar="SOURCE", help='a small model to guess with, or "lookup"'
        )
    for sub in (generate, batch, pack, verify):
        sub.add_argument(
            "--progress", action=argparse.BooleanOptionalAction, help="default: on in a terminal"
        )
    for sub in (generate, batch, plan, verify):
        sub.add_argument(
            "--trust-remote-code", action="store_true", help="run the repository's own Python code"
        )

    cache = command("cache", _lazily("cli.cache", "manage_cache"), "list or clear the disk cache")
    cache.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    cache.add_argument("source", nargs="?", metavar="SOURCE", default=None, help="this one alone")
    cache.add_argument("--cache-dir", metavar="DIR", help=_CACHE_DIR_HELP)
    return parser


def _add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder, org/name, s3://… or other URL")
    add = parser.add_argument_group("source").add_argument
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--subfolder", help="the folder inside SOURCE that holds config.json")
    add("--variant", help="as in transformers: fp16 for model.fp16.safetensors")
    add("--token", help="a Hub token; HF_TOKEN keeps it out of the process list")
    add("--storage-options", type=_json_object, metavar="JSON", help="for the store, as in fsspec")


def _add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--device", help='"auto" (the default), "cpu", "cuda", "cuda:1", "mps"')
    add("--dtype", help='"auto" (the checkpoint\'s own), "bfloat16", "float16", "float32"')
    add("--host-memory", metavar="SIZE", help=f"RAM for weights: {_SIZE_HELP}")
    add("--device-memory", metavar="SIZE", help=f"GPU memory for weights: {_SIZE_HELP}")
    add(
        "--disk-cache",
        metavar="SIZE",
        help='disk for remote weights: a size or "auto" (default: 0)',
    )
    add("--cache-dir", metavar="DIR", help=_CACHE_DIR_HELP)
    add("--exact", action="store_true", help="logits bit-identical to a fully loaded model's")
    add("--adapter", metavar="SOURCE", help="a PEFT LoRA adapter")
    add("--attn-implementation", metavar="NAME", help="as in transformers")


def _add_generation(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("generation").add_argument
    add("-n", "--max-new-tokens", type=_COUNT, metavar="N", help="default: 64")
    add("--raw", action="store_true", help="skip the chat template")
    add("--system", metavar="TEXT", help="a system message")
    add("--sample", action="store_true", help="sample; the three options below imply it")
    add("--temperature", type=_number(float, lambda t: t >= 0, "0 or more"), metavar="T")
    add("--top-p", type=_number(float, lambda p: 0 < p <= 1, "above 0, up to 1"), metavar="P")
    add("--top-k", type=_COUNT, metavar="K")
    add("--seed", type=int, help="makes sampling repeatable")


def _number(kind: Any, is_valid: Callable[[float], bool], rule: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if is_valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} must be {rule}")

    return parse


_COUNT = _number(int, lambda n: n > 0, "a whole number above 0")


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(table := json.loads(text), dict):
            return table
    except ValueError:
        pass
    # The text is not echoed, since it may hold a key.
    raise argparse.ArgumentTypeError("must be a JSON object, such as '{\"anon\": true}'")
