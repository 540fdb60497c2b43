"""Printing the text of `layerfeed generate` as it comes, with the progress bar below it."""

import sys
from typing import Any, TextIO, cast

import torch
from transformers import PreTrainedTokenizerBase

from layerfeed.batch.prompts import CONTEXT_TOKENS, decode
from layerfeed.common.progress import ProgressBar


class TokenPrinter:
    """A streamer for `generate` that prints each token at once, and counts them.

    transformers' own waits for a word to end, and a token here may take minutes.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, bar: ProgressBar, *, continues_prompt: bool
    ) -> None:
        self.count = 0
        self._tokenizer = tokenizer
        self._continues_prompt = continues_prompt
        self._ids: list[int] | None = None
        self._printed = 0
        self._bar = bar
        self._shares_screen = sys.stdout.isatty() and sys.stderr.isatty()
        if self._shares_screen:
            bar.write_to(cast(TextIO, _LineBelow()))

    def put(self, ids: torch.Tensor) -> None:
        new = ids.flatten().tolist()
        if self._ids is None:  # The prompt.
            self._ids = new[-CONTEXT_TOKENS:] if self._continues_prompt else []
            self._printed = len(self._text())
            return
        if self._shares_screen:  # The text may need the bar's line.
            self._bar.close()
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


class _LineBelow:
    """Lets the bar write under the text on a terminal, and puts the cursor back."""

    def write(self, text: str) -> None:
        # Down and up scrolls if need be. Then: save, down, the text without wrapping, restore.
        sys.stderr.write(f"\x1bD\x1bM\x1b7\x1bD\x1b[?7l{text}\x1b[?7h\x1b8")

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)
