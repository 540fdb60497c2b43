"""The arguments that several commands share, and the parsers of their values."""

import json
from argparse import Action, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from typing import Any

CACHE_DIR_HELP = "default: layerfeed in the user's cache folder"
SAMPLING = ("temperature", "top_p", "top_k")
_SIZE_HELP = 'bytes, "4GB", "512MiB", "auto" (the default) or "min"'


def add_source(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder, org/name, s3://… or other URL")
    add = parser.add_argument_group("source").add_argument
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--subfolder", help="the folder inside SOURCE that holds config.json")
    add("--variant", help="as in transformers: fp16 for model.fp16.safetensors")
    add("--token", help="a Hub token; HF_TOKEN keeps it out of the process list")
    add("--storage-options", type=json_object, metavar="JSON", help="for the store, as in fsspec")


def add_dest(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("dest", metavar="DEST", help="a new folder, or s3://… or another URL")
    add("--dest-options", type=json_object, metavar="JSON", help="for DEST's store")


def add_model(parser: ArgumentParser) -> None:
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
    add("--cache-dir", metavar="DIR", help=f"the disk cache, or a Hub cache ({CACHE_DIR_HELP})")
    add(
        "--exact",
        action="store_true",
        help="logits bit-identical to a fully loaded model's (for a mixture, with eager experts)",
    )
    add(
        "--compression",
        choices=("4bit", "8bit"),
        help="run a lossy, quantized copy, which is made once in the cache folder",
    )
    add("--adapter", metavar="SOURCE", help="a PEFT adapter, such as LoRA")
    add("--attn-implementation", metavar="NAME", help="as in transformers")


def add_running_model(parser: ArgumentParser) -> None:
    """Add all the options of a command that opens a model to generate with."""
    add_model(parser)
    parser.add_argument("--trace", metavar="FILE", help="write a timeline for ui.perfetto.dev")
    add_draft(parser)
    add_progress(parser)
    add_trust_remote_code(parser)


def add_reply(add: Callable[..., Action], default_tokens: int) -> None:
    """Add the options that shape a reply, with the `add_argument` of the command's own group."""
    temperature = number(float, lambda t: t >= 0, "0 or more")
    probability = number(float, lambda p: 0 < p <= 1, "above 0, up to 1")
    add("--system", metavar="TEXT", help="a system message")
    add("-n", "--max-new-tokens", type=count, metavar="N", help=f"default: {default_tokens}")
    add("--temperature", type=temperature, metavar="T", help="this or the next two sample")
    add("--top-p", type=probability, metavar="P")
    add("--top-k", type=count, metavar="K")
    add("--seed", type=int, help="makes sampling repeatable")


def add_sample(add: Callable[..., Action]) -> None:
    add("--sample", action="store_true", help="sample, by default with the model's own settings")


def take_sampling(options: dict[str, Any]) -> dict[str, Any]:
    """Remove `--sample` and its settings, and return them under transformers' names."""
    samples = options.pop("sample", False)
    given = {name: options.pop(name) for name in SAMPLING if name in options}
    if given.get("temperature") == 0:
        return {"do_sample": False}
    return {"do_sample": samples or bool(given), **given}


def add_draft(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--draft", metavar="SOURCE", help='a small model to guess with, or "lookup"'
    )


def add_progress(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--progress", action=BooleanOptionalAction, help="default: on in a terminal"
    )


def add_trust_remote_code(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the repository's own Python code"
    )


def number(
    kind: Callable[[str], float], is_valid: Callable[[float], bool], rule: str
) -> Callable[[str], float]:
    """Make a `type=` for argparse that takes valid numbers, and quotes `rule` for the others."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = None
        if value is None or not is_valid(value):
            raise ArgumentTypeError(f"{text!r} must be {rule}")
        return value

    return parse


count = number(int, lambda n: n > 0, "a whole number above 0")


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        # The text is not echoed, since it may hold a key.
        raise ArgumentTypeError("must be a JSON object, such as '{\"anon\": true}'")
    return value
