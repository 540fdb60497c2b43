"""`layerfeed generate`."""

import contextlib
import io
import sys
import time
from argparse import ArgumentParser
from typing import TYPE_CHECKING, Any, cast

from layerfeed.cli import arguments
from layerfeed.common import text
from layerfeed.common.errors import OptionError

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

    from layerfeed.pipeline.stats import Stats

SUMMARY = "continue a prompt, token by token"
EXAMPLE = 'layerfeed generate HuggingFaceTB/SmolLM2-135M-Instruct "Tell me a joke" -n 20'
_MAX_NEW_TOKENS = 64
_SAMPLING = ("temperature", "top_p", "top_k")


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("prompt", metavar="PROMPT", help='the text, or "-" for standard input')

    count = arguments.count
    temperature = arguments.number(float, lambda t: t >= 0, "0 or more")
    probability = arguments.number(float, lambda p: 0 < p <= 1, "above 0, up to 1")
    add = parser.add_argument_group("generation").add_argument
    add("-n", "--max-new-tokens", type=count, metavar="N", help=f"default: {_MAX_NEW_TOKENS}")
    add("--raw", action="store_true", help="skip the chat template")
    add("--system", metavar="TEXT", help="a system message")
    add("--sample", action="store_true", help="sample; the three options below imply it")
    add("--temperature", type=temperature, metavar="T")
    add("--top-p", type=probability, metavar="P")
    add("--top-k", type=count, metavar="K")
    add("--seed", type=int, help="makes sampling repeatable")

    arguments.add_model(parser)
    parser.add_argument("--trace", metavar="FILE", help="write a timeline for ui.perfetto.dev")
    arguments.add_draft(parser)
    arguments.add_progress(parser)
    arguments.add_trust_remote_code(parser)


def run(
    source: str,
    prompt: str,
    *,
    max_new_tokens: int = _MAX_NEW_TOKENS,
    raw: bool = False,
    system: str | None = None,
    sample: bool = False,
    seed: int | None = None,
    trace: str | None = None,
    **options: Any,
) -> None:
    import torch

    from layerfeed.api.auto_model import AutoModel
    from layerfeed.batch.memory.estimate import chunk_for_prompt, chunk_options
    from layerfeed.batch.prompts import check_model
    from layerfeed.cli.token_printer import TokenPrinter
    from layerfeed.models.running.feed import runtime_of

    sampling = _take_sampling(options, sample=sample)
    if prompt == "-":
        prompt = text.read_standard_input()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")

    model = AutoModel.from_pretrained(source, **options)
    with model.feed as feed, contextlib.ExitStack() as at_end:
        if trace:
            feed.save_trace(trace)  # A bad path should fail now, and not after the run.
            at_end.callback(feed.save_trace, trace)
        check_model(model)
        chat = bool(model.tokenizer.chat_template) and not raw
        inputs = _encode(model.tokenizer, prompt, system, chat=chat).to(model.device)
        bar = runtime_of(model).pipeline.metrics.progress
        printer = TokenPrinter(model.tokenizer, bar, continues_prompt=not chat)
        if seed is not None:
            torch.manual_seed(seed)
        model.generation_config.max_length = None

        began = time.perf_counter()
        chunk = chunk_for_prompt(model, inputs["input_ids"].shape[1], max_new_tokens)
        model.generate(
            input_ids=inputs["input_ids"],
            attention_mask=inputs.get("attention_mask"),
            max_new_tokens=max_new_tokens,
            num_beams=1,
            streamer=printer,
            **sampling,
            **chunk_options(chunk),
        )
        seconds = time.perf_counter() - began
        stats = feed.stats()
    _print_speed(printer.count, seconds, stats, has_draft=bool(options.get("draft")))


def _take_sampling(options: dict[str, Any], *, sample: bool) -> dict[str, Any]:
    """Remove the options of sampling, and return them as `generate` takes them."""
    given = {name: options.pop(name) for name in _SAMPLING if name in options}
    if given.get("temperature") == 0:
        return {"do_sample": False}
    return {"do_sample": sample or bool(given), **given}


def _encode(
    tokenizer: "PreTrainedTokenizerBase", prompt: str, system: str | None, *, chat: bool
) -> "BatchEncoding":
    """Tokenize the prompt, through the chat template if `chat` is set."""
    if chat:
        messages = [{"role": "system", "content": system}] if system is not None else []
        messages.append({"role": "user", "content": prompt})
        encoded = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        return cast("BatchEncoding", encoded)
    if system is not None:
        raise OptionError("--system needs a chat template. Put the text in the prompt instead.")
    inputs: BatchEncoding = tokenizer(prompt, return_tensors="pt")
    if not inputs["input_ids"].numel():
        raise OptionError("The prompt is empty. Give some text to continue.")
    return inputs


def _print_speed(tokens: int, seconds: float, stats: "Stats", *, has_draft: bool) -> None:
    parts = [f"{tokens} tokens in {seconds:.1f} s: {tokens / seconds:.3g} tokens/s"]
    if has_draft:
        parts.append(f"{stats.tokens_per_pass:.1f} tokens a pass")
    parts.append(f"{stats.bytes_read / seconds / 1e9:.3g} GB/s")
    parts.append(f"limited by {stats.bottleneck}")
    print(", ".join(parts), file=sys.stderr)
