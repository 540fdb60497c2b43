"""The command line. It imports torch only once the arguments have parsed."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from layerfeed import __version__
from layerfeed._errors import LayerfeedError
from layerfeed.storage._urls import redact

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


def _generate(**options: Any) -> None:
    from layerfeed._generate import generate

    generate(**options)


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

    generate = command("generate", _generate, "continue a prompt, printing tokens as they come")
    _add_source(generate)
    generate.add_argument("prompt", metavar="PROMPT", help='the text, or "-" for standard input')
    _add_generation(generate)
    _add_model(generate)
    return parser


def _add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder, org/name, s3://… or other URL")
    add = parser.add_argument_group("source").add_argument
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--subfolder", help="the folder inside SOURCE that holds config.json")
    add("--token", help="a Hub token; HF_TOKEN keeps it out of the process list")
    add("--storage-options", type=_json_object, metavar="JSON", help="for the store, as in fsspec")


def _add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--device", help='"auto" (the default), "cpu", "cuda", "cuda:1", "mps"')
    add("--dtype", help='"auto" (the checkpoint\'s own), "bfloat16", "float16", "float32"')
    add("--host-memory", metavar="SIZE", help=f"RAM for weights: {_SIZE_HELP}")
    add("--device-memory", metavar="SIZE", help=f"GPU memory for weights: {_SIZE_HELP}")
    add("--exact", action="store_true", help="logits bit-identical to a fully loaded model's")
    add("--attn-implementation", metavar="NAME", help="as in transformers")
    add("--trust-remote-code", action="store_true", help="run the repository's own Python code")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: on in a terminal")


def _add_generation(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("generation").add_argument
    count = _number(int, lambda n: n > 0, "a whole number above 0")
    add("-n", "--max-new-tokens", type=count, metavar="N", help="default: 64")
    add("--raw", action="store_true", help="skip the chat template")
    add("--system", metavar="TEXT", help="a system message")
    add("--sample", action="store_true", help="sample; the three options below imply it")
    add("--temperature", type=_number(float, lambda t: t >= 0, "0 or more"), metavar="T")
    add("--top-p", type=_number(float, lambda p: 0 < p <= 1, "above 0, up to 1"), metavar="P")
    add("--top-k", type=count, metavar="K")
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


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(table := json.loads(text), dict):
            return table
    except ValueError:
        pass
    # The text is not echoed, since it may hold a key.
    raise argparse.ArgumentTypeError("must be a JSON object, such as '{\"anon\": true}'")
