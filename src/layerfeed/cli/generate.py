"""`layerfeed generate`."""

import sys
import time
from argparse import ArgumentParser
from typing import TYPE_CHECKING, Any

from layerfeed.cli import arguments
from layerfeed.cli.trace import saving_trace
from layerfeed.common import text
from layerfeed.common.errors import OptionError

if TYPE_CHECKING:
    from layerfeed.batch.rows import Row
    from layerfeed.cli.token_printer import TokenPrinter
    from layerfeed.models.running.streamed_model import StreamedModel
    from layerfeed.pipeline.stats import Stats

SUMMARY = "continue a prompt, token by token"
EXAMPLE = 'layerfeed generate HuggingFaceTB/SmolLM2-135M-Instruct "Tell me a joke" -n 20'
_MAX_NEW_TOKENS = 64


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("prompt", metavar="PROMPT", help='the text, or "-" for standard input')

    add = parser.add_argument_group("generation").add_argument
    add("--raw", action="store_true", help="skip the chat template")
    arguments.add_reply(add, _MAX_NEW_TOKENS)
    arguments.add_sample(add)

    arguments.add_running_model(parser)


def run(
    source: str,
    prompt: str,
    *,
    max_new_tokens: int = _MAX_NEW_TOKENS,
    raw: bool = False,
    system: str | None = None,
    seed: int | None = None,
    trace: str | None = None,
    **options: Any,
) -> None:
    import torch

    from layerfeed.api.auto_model import AutoModel
    from layerfeed.batch.tokens.prompts import check_model

    sampling = arguments.take_sampling(options)
    if prompt == "-":
        prompt = text.read_standard_input()

    model = AutoModel.from_pretrained(source, **options)
    with model.feed as feed, saving_trace(feed, trace):
        check_model(model)
        row = _row(model, prompt, system, max_new_tokens, raw=raw)
        if seed is not None:
            torch.manual_seed(seed)

        began = time.perf_counter()
        printer = _print_reply(model, row, sampling)
        seconds = time.perf_counter() - began
        stats = feed.stats()

    speed = _speed(len(printer.reply), seconds, stats, has_draft=bool(options.get("draft")))
    if printer.completion and printer.completion.finish_reason == "length":
        speed = f"The reply was cut at its limit. For more, raise -n. {speed}"
    print(speed, file=sys.stderr)


def _row(
    model: "StreamedModel", prompt: str, system: str | None, max_new_tokens: int, *, raw: bool
) -> "Row":
    """Encode the prompt, through the chat template if there is one and it is wanted."""
    from layerfeed.batch.options.sampling import Sampling
    from layerfeed.batch.rows import Row
    from layerfeed.batch.tokens.prompts import PromptEncoder

    given: object = prompt
    if model.tokenizer.chat_template and not raw:
        earlier = [{"role": "system", "content": system}] if system is not None else []
        given = [*earlier, {"role": "user", "content": prompt}]
    elif system is not None:
        raise OptionError("--system needs a chat template. Put the text in the prompt instead.")
    elif not (prompt or model.tokenizer(prompt)["input_ids"]):
        raise OptionError("The prompt is empty. Give some text to continue.")

    encoder = PromptEncoder(model)
    ids, is_chat = encoder.encode(given)
    row = Row(None, ids, max_new_tokens, Sampling.parse({}), is_chat)
    encoder.warn_past_context([row])
    return row


def _print_reply(model: "StreamedModel", row: "Row", sampling: dict[str, Any]) -> "TokenPrinter":
    """Generate the row's reply, and return the printer that has shown it."""
    import torch
    from transformers import StoppingCriteriaList

    from layerfeed.batch.generating import one_reply_options
    from layerfeed.batch.memory.estimate import chunk_for_prompt, chunk_options
    from layerfeed.batch.tokens.replies import ReplyDecoder
    from layerfeed.cli.screen import Screen
    from layerfeed.cli.token_printer import TokenPrinter
    from layerfeed.models.running.feed import runtime_of

    decoder = ReplyDecoder(model)
    printer = TokenPrinter(decoder, row, Screen(runtime_of(model).pipeline.metrics.progress))
    options = one_reply_options(decoder)
    if decoder.stops:
        options["stopping_criteria"] = StoppingCriteriaList([printer.has_ended])
    model.generation_config.max_length = None
    ids = torch.tensor([row.ids], device=model.device)
    model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=row.max_new_tokens,
        streamer=printer,
        **options,
        **sampling,
        **chunk_options(chunk_for_prompt(model, len(row.ids), row.max_new_tokens)),
    )
    return printer


def _speed(tokens: int, seconds: float, stats: "Stats", *, has_draft: bool) -> str:
    parts = [f"{tokens} tokens in {seconds:.1f} s: {tokens / seconds:.3g} tokens/s"]
    if has_draft:
        parts.append(f"{stats.tokens_per_pass:.1f} tokens a pass")
    parts.append(f"{stats.bytes_read / seconds / 1e9:.3g} GB/s")
    parts.append(f"limited by {stats.bottleneck}")
    return ", ".join(parts)
