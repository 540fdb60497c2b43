"""The `layerfeed` program: it finds the command, runs it, and turns a failure into one line."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from layerfeed import __version__
from layerfeed.cli import (
    batch,
    cache,
    chat,
    finetune,
    generate,
    pack,
    plan,
    quantize,
    serve,
    verify,
)
from layerfeed.common.errors import LayerfeedError
from layerfeed.storage.urls import redact

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "batch": batch,
    "serve": serve,
    "finetune": finetune,
    "plan": plan,
    "quantize": quantize,
    "pack": pack,
    "verify": verify,
    "cache": cache,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status."""
    options = _parse(arguments)
    run = options.pop("run")
    debug = options.pop("debug")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("layerfeed: %(message)s"))
    log = logging.getLogger("layerfeed")
    log.addHandler(handler)
    log.setLevel(logging.INFO if debug else logging.WARNING)
    try:
        run(**options)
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


def _parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    parser = make_parser()
    options, extra = parser.parse_known_args(arguments)
    if extra:
        message = f"unrecognized arguments: {' '.join(extra)}"
        if options.run in (batch.run, finetune.run) and all(map(os.path.exists, extra)):
            message += ". -i takes one name, so put a glob in quotes: -i 'in/*.jsonl'"
        parser.error(message)
    return vars(options)


def make_parser() -> argparse.ArgumentParser:
    """The parser for all commands. What it returns holds `run`, `debug` and `run`'s arguments."""
    parser = argparse.ArgumentParser(
        prog="layerfeed",
        description="Run Hugging Face models larger than the GPU, the RAM or the disk.",
        epilog=f"example:\n  {generate.EXAMPLE}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"layerfeed {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.SUMMARY,
            description=command.SUMMARY,
            epilog=f"example:\n  {command.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            # An option that is not given is left out, so that the library's default applies.
            argument_default=argparse.SUPPRESS,
        )
        subparser.set_defaults(run=command.run, debug=False)
        subparser.add_argument("--debug", action="store_true", help="show retries and tracebacks")
        command.add_arguments(subparser)
    return parser
