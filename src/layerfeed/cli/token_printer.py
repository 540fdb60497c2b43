"""Printing a reply as its tokens come, for `layerfeed generate` and `layerfeed chat`."""

from typing import Any

import torch

from layerfeed.batch.rows import Row
from layerfeed.batch.tokens.replies import Completion, ReplyDecoder
from layerfeed.cli.screen import Screen


class ReplyPrinter:
    """Prints what is new in a reply. The answer goes to standard output, and reasoning aside."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._answer = _GrowingText(screen, is_aside=False)
        self._reasoning = _GrowingText(screen, is_aside=True)

    def show(self, text: str, reasoning: str | None) -> None:
        self._reasoning.extend_to(reasoning or "")
        if text:
            self._reasoning.end_line()
        self._answer.extend_to(text)

    def end(self) -> None:
        """End the answer's line, even if the answer is empty."""
        self._reasoning.end_line()
        self._screen.write("\n")


class TokenPrinter:
    """A streamer for `generate` that prints each token at once.

    transformers' own waits for a word to end, and a token here may take minutes.
    """

    def __init__(self, decoder: ReplyDecoder, row: Row, screen: Screen) -> None:
        self.reply: list[int] = []
        self.completion: Completion | None = None
        self._decoder = decoder
        self._row = row
        self._has_seen_prompt = False
        self._printer = ReplyPrinter(screen)

    def put(self, ids: torch.Tensor) -> None:
        if not self._has_seen_prompt:
            self._has_seen_prompt = True
            return
        for token in ids.flatten().tolist():  # A draft gives several at once.
            if self.completion is None:
                self.reply.append(token)
                self.completion = self._decoder.completion_if_ended(self._row, self.reply)
        if self.completion is None:
            self._printer.show(*self._decoder.so_far(self._row, self.reply))

    def end(self) -> None:
        completion = self.completion or self._decoder.completion(self._row, self.reply)
        self._printer.show(completion.text, completion.reasoning)
        self._printer.end()

    def has_ended(self, sequences: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """A stopping criterion, for the stop strings that the decoder finds."""
        return torch.tensor([self.completion is not None], device=sequences.device)


class _GrowingText:
    """Prints what is new in a text that grows at its end."""

    def __init__(self, screen: Screen, *, is_aside: bool) -> None:
        self._screen = screen
        self._is_aside = is_aside
        self._printed = 0
        self._is_in_a_line = False

    def extend_to(self, text: str) -> None:
        if len(text) > self._printed:
            self._screen.write(text[self._printed :], is_aside=self._is_aside)
            self._printed = len(text)
            self._is_in_a_line = True

    def end_line(self) -> None:
        if self._is_in_a_line:
            self._screen.write("\n", is_aside=self._is_aside)
            self._is_in_a_line = False
