"""`layerfeed generate`."""

import contextlib
import io
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from layerfeed.api.auto_model import AutoModel
from layerfeed.batch.memory.estimate import chunk_for_prompt, chunk_options
from layerfeed.batch.prompts import CONTEXT_TOKENS, check_model, decode
from layerfeed.common.errors import OptionError
from layerfeed.models.running.feed import runtime_of


class _LineBelow:
    """Lets the bar write under the text on a terminal, and puts the cursor back."""

    def write(self, text: str) -> None:
        # Down and up scrolls if need be. Then: save, down, the text without wrapping, restore.
        sys.stderr.write(f"\x1bD\x1bM\x1b7\x1bD\x1b[?7l{text}\x1b[?7h\x1b8")

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


class _TokenPrinter:
    """transformers' streamer waits for a word to end, and a token here may take minutes."""

    def __init__(self, tokenizer: Any, *, continues_prompt: bool, on_token: Callable[[], None]):
        self.count = 0
        self._tokenizer, self._continues_prompt = tokenizer, continues_prompt
        self._on_token = on_token
        self._ids: list[int] | None = None
        self._printed = 0

    def put(self, ids: torch.Tensor) -> None:
        new = ids.flatten().tolist()
        if self._ids is None:  # The prompt.
            self._ids = new[-CONTEXT_TOKENS:] if self._continues_prompt else []
            self._printed = len(self._text())
            return
        self._on_token()
        self._ids += new
        self.count += len(new)
        self._print(self._text().rstrip("\ufffd"))  # A character may span several tokens.

    def end(self) -> None:
        self._print(self._text())
        print(flush=True)

    def _text(self) -> str:
        return decode(self._tokenizer, self._ids or [])

    def _print(self, text: str) -> None:
        print(text[self._printed :], end="", flush=True)
        self._printed = max(self._printed, len(text))


def generate(
    source: str,
    prompt: str,
    *,
    max_new_tokens: int = 64,
    raw: bool = False,
    system: str | None = None,
    sample: bool = False,
    seed: int | None = None,
    trace: str | None = None,
    **options: Any,
) -> None:
    sampling = {
        key: options.pop(key) for key in ("temperature", "top_p", "top_k") if key in options
    }
    if sampling.get("temperature") == 0:
        sample, sampling = False, {}
    if prompt == "-":
        prompt = sys.stdin.read().removeprefix("\ufeff")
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
        shared_screen = sys.stdout.isatty() and sys.stderr.isatty()
        bar.file = _LineBelow() if shared_screen else None
        make_way = bar.close if shared_screen else lambda: None
        printer = _TokenPrinter(model.tokenizer, continues_prompt=not chat, on_token=make_way)
        if seed is not None:
            torch.manual_seed(seed)
        model.generation_config.max_length = None
        began = time.perf_counter()
        chunk = chunk_for_prompt(model, inputs["input_ids"].shape[1], max_new_tokens)
        model.generate(
            input_ids=inputs["input_ids"],
            attention_mask=inputs.get("attention_mask"),
            max_new_tokens=max_new_tokens,
            do_sample=sample or bool(sampling),
            num_beams=1,
            streamer=printer,
            **sampling | chunk_options(chunk),
        )
        seconds, stats = time.perf_counter() - began, feed.stats()
    print(
        f"{printer.count} tokens in {seconds:.1f} s: {printer.count / seconds:.3g} tokens/s, "
        + (f"{stats.tokens_per_pass:.1f} tokens a pass, " if options.get("draft") else "")
        + f"{stats.bytes_read / seconds / 1e9:.3g} GB/s, limited by {stats.bottleneck}",
        file=sys.stderr,
    )


def _encode(tokenizer: Any, prompt: str, system: str | None, *, chat: bool) -> Any:
    if chat:
        messages = [{"role": "system", "content": system}] if system is not None else []
        messages.append({"role": "user", "content": prompt})
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    if system is not None:
        raise OptionError("--system needs a chat template. Put the text in the prompt instead.")
    inputs = tokenizer(prompt, return_tensors="pt")
    if not inputs["input_ids"].numel():
        raise OptionError("The prompt is empty. Give some text to continue.")
    return inputs
