"""Printing the text of `layerfeed generate` as it comes, with the progress bar below it."""

import sys
from typing import Any, TextIO, cast

import torch

from layerfeed.batch.rows import Row
from layerfeed.batch.tokens.replies import Completion, ReplyDecoder
from layerfeed.common.progress import ProgressBar


class TokenPrinter:
    """A streamer for `generate` that prints each token at once.

    transformers' own waits for a word to end, and a token here may take minutes. The answer goes
    to standard output, and any reasoning to standard error.
    """

    def __init__(self, decoder: ReplyDecoder, row: Row, bar: ProgressBar) -> None:
        self.reply: list[int] = []
        self.completion: Completion | None = None
        self._decoder = decoder
        self._row = row
        self._has_seen_prompt = False
        self._answer = _GrowingText(sys.stdout)
        self._reasoning = _GrowingText(sys.stderr)
        self._bar = bar
        self._shares_screen = sys.stderr.isatty() and (
            sys.stdout.isatty() or decoder.parts_reasoning
        )
        if self._shares_screen:
            bar.write_to(cast(TextIO, _LineBelow()))

    def put(self, ids: torch.Tensor) -> None:
        if not self._has_seen_prompt:
            self._has_seen_prompt = True
            return
        if self._shares_screen:  # The text may need the bar's line.
            self._bar.close()
        for token in ids.flatten().tolist():  # A draft gives several at once.
            if self.completion is None:
                self.reply.append(token)
                self.completion = self._decoder.completion_if_ended(self._row, self.reply)
        if self.completion is None:
            self._print(*self._decoder.so_far(self._row, self.reply))

    def end(self) -> None:
        completion = self.completion or self._decoder.completion(self._row, self.reply)
        self._print(completion.text, completion.reasoning)
        self._reasoning.end_line()
        print(flush=True)

    def has_ended(self, sequences: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """A stopping criterion, for the stop strings that the decoder finds."""
        return torch.tensor([self.completion is not None], device=sequences.device)

    def _print(self, text: str, reasoning: str | None) -> None:
        self._reasoning.extend_to(reasoning or "")
        if text:
            self._reasoning.end_line()
        self._answer.extend_to(text)


class _GrowingText:
    """Prints what is new in a text that grows at its end."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._printed = 0
        self._is_in_a_line = False

    def extend_to(self, text: str) -> None:
        if len(text) > self._printed:
            print(text[self._printed :], end="", file=self._file, flush=True)
            self._printed = len(text)
            self._is_in_a_line = True

    def end_line(self) -> None:
        if self._is_in_a_line:
            print(file=self._file, flush=True)
            self._is_in_a_line = False


class _LineBelow:
    """Lets the bar write under the text on a terminal, and puts the cursor back."""

    def write(self, text: str) -> None:
        # Down and up scrolls if need be. Then: save, down, the text without wrapping, restore.
        sys.stderr.write(f"\x1bD\x1bM\x1b7\x1bD\x1b[?7l{text}\x1b[?7h\x1b8")

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)
