"""From new tokens to a reply: where it ends, and what its text is.

Every command and function that returns or prints a reply comes here.
"""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from transformers import GenerationConfig

from layerfeed.batch.rows import Row, TokenScore
from layerfeed.batch.tokens.markers import TOKENS_OF_A_MARKER, Markers, Parted
from layerfeed.batch.tokens.reasoning import ReasoningParser
from layerfeed.batch.tokens.spelling import is_byte_fallback
from layerfeed.batch.tools.reader import Written
from layerfeed.models.running.streamed_model import StreamedModel

_CONTEXT_TOKENS = 4  # The end of a prompt decides whether what follows keeps a leading space.
_PART_OF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What the model wrote after one prompt.

    `token_ids` are all the new ones. `text` has no special tokens, and ends before a stop. Where
    the model sets its reasoning apart with special tokens, that is in `reasoning` alone.

    If they were asked for, `logprobs` and `top_logprobs` have an item for each of `token_ids`: its
    log-probability, and those of the likeliest ids in its place, best first. With `echo`, `text`
    and `token_ids` begin with the prompt, whose first token has a log-probability of NaN.
    `tool_calls` are in the form that the assistant's message has in a chat.
    """

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "tool_calls"]
    reasoning: str | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    tool_calls: list[dict[str, Any]] | None = None


def end_ids_of(config: GenerationConfig) -> set[int]:
    """The tokens at which this config ends a reply."""
    if config.eos_token_id is None:
        return set()
    return set(torch.as_tensor(config.eos_token_id).flatten().tolist())


def default_end_ids(model: StreamedModel) -> set[int]:
    """The generation config's end tokens, and the tokenizer's, which a fine-tune often changes."""
    end_ids = end_ids_of(model.generation_config)
    if model.tokenizer.eos_token_id is not None:
        end_ids.add(model.tokenizer.eos_token_id)
    return end_ids


class ReplyDecoder:
    """Decodes the replies of one model. Each row's `options` are its `Sampling`.

    A reply ends at one of `end_ids`, which by default are the model's own.
    """

    def __init__(self, model: StreamedModel, end_ids: set[int] | None = None) -> None:
        config = model.generation_config
        tokenizer = model.tokenizer
        self.end_ids = sorted(default_end_ids(model) if end_ids is None else end_ids)
        stops = config.stop_strings or ()
        self.stops = (stops,) if isinstance(stops, str) else tuple(stops)
        """The strings at which the checkpoint ends every reply."""

        self._tokenizer = tokenizer
        self._has_own_sequence = model.config.is_encoder_decoder
        # The text leaves these out, so a stop that is one of them must be found by its id.
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._special = {number: str(token) for number, token in added.items() if token.special}
        self._reasoning = ReasoningParser.of(tokenizer, set(self._special.values()))

    @property
    def parts_reasoning(self) -> bool:
        """Whether the model's replies can have a `reasoning`."""
        return self._reasoning is not None

    def completion_if_ended(self, row: Row, reply: list[int]) -> Completion | None:
        """The row's completion, if the reply's latest token is its last."""
        stops = self._stops_of(row)
        is_end_token = reply[-1] in self.end_ids or self._special.get(reply[-1]) in stops
        is_at_limit = len(reply) >= row.max_new_tokens
        if not (is_end_token or is_at_limit or self._has_recent_stop(row, reply, stops)):
            return None

        text, reasoning = self._part(row, reply[:-1] if is_end_token else reply)
        cuts = [text.index(stop) for stop in stops if stop in text]
        if not (cuts or is_end_token or is_at_limit):
            return None
        return Completion(
            text=text[: min(cuts)] if cuts else text,
            token_ids=reply,
            finish_reason="stop" if cuts or is_end_token else "length",
            reasoning=reasoning,
        )

    def completion(self, row: Row, reply: list[int]) -> Completion:
        """The completion of a row that some rule of the model's own has ended."""
        text, reasoning = self._part(row, reply)
        return Completion(text=text, token_ids=reply, finish_reason="stop", reasoning=reasoning)

    def with_scores(
        self, row: Row, completion: Completion, scores: Sequence[TokenScore]
    ) -> Completion:
        """The completion as its row asked for it. The engine calls this last, for every row."""
        options = row.options
        if options.calls and completion.finish_reason == "stop":
            completion = self._with_calls(row, completion)
        if options.echo:
            text = self._decode(row.ids, skips=options.skip_special_tokens) + completion.text
            completion = replace(completion, text=text, token_ids=row.ids + completion.token_ids)
            scores = [TokenScore(math.nan, [], []), *scores]
        if options.logprobs is None:
            return completion
        return replace(
            completion,
            logprobs=[each.logprob for each in scores],
            top_logprobs=[dict(zip(e.top_ids, e.top_logprobs, strict=True)) for e in scores],
        )

    def so_far(self, row: Row, reply: list[int]) -> Parted:
        """As much of an unfinished reply as later tokens cannot change.

        Its completion will begin with this, even if the latest token turns out to be its last.
        """
        reply = self._settled_tokens(reply)
        text, reasoning = self._part(row, reply, is_whole=False)
        text = _before_any_stop(text.rstrip(_PART_OF_A_CHARACTER), self._stops_of(row))
        if self._reasoning and text.isspace():  # It is dropped if reasoning follows.
            text = ""
        if text and row.options.calls and row.options.skip_special_tokens:
            # Calls are taken out of the text only if all are sound, which the end will show.
            written = self._written(row, reply, is_whole=False)
            words = self._without_markers(row.options.calls.words_before(self._tokenizer, written))
            shorter, longer = sorted([text.rstrip(), words.strip()], key=len)
            text = shorter if longer.startswith(shorter) else ""
        return Parted(text, reasoning and reasoning.rstrip(_PART_OF_A_CHARACTER).rstrip())

    @functools.cached_property
    def _markers(self) -> Markers | None:
        return Markers.of(self._tokenizer)

    def _with_calls(self, row: Row, completion: Completion) -> Completion:
        """The completion with its tool calls taken out of its text, if all of them are sound."""
        ids = completion.token_ids
        has_end_token = bool(ids) and ids[-1] in self.end_ids
        if not (has_end_token or row.options.calls.format):
            return completion  # A response template would take half of a call for a whole one.
        reply = self._written(row, ids, is_whole=True)
        found = row.options.calls.read(self._tokenizer, reply, row.options.seed)
        if found is None:
            return completion

        beside, calls = found
        text = completion.text
        if row.options.skip_special_tokens:
            text = self._without_markers(beside)
            for stop in self._stops_of(row):
                text = text.partition(stop)[0]
            text = text.strip()
        return replace(completion, text=text, tool_calls=calls, finish_reason="tool_calls")

    def _written(self, row: Row, ids: list[int], *, is_whole: bool) -> Written:
        prompt = self._decode(row.ids, skips=False)
        whole = answer = self._text_of(row, ids, skips=False)
        if not is_whole:
            whole = answer = whole.rstrip(_PART_OF_A_CHARACTER)
        elif ids and ids[-1] in self.end_ids:
            answer = self._text_of(row, ids[:-1], skips=False)
        if self._markers:  # A call that the model only thinks of is not made.
            stage = self._markers.stage_after(prompt)
            answer = self._markers.split(stage, answer, is_whole=is_whole).text
        return Written(prompt, whole, answer)

    def _settled_tokens(self, reply: list[int]) -> list[int]:
        """The reply without an end token, and without a run of byte tokens that may go on.

        If such a run ends in half of a character, decoding spoils every character in it.
        """
        end = len(reply) - (bool(reply) and reply[-1] in self.end_ids)
        for index in reversed(range(end)):
            if is_byte_fallback(self._tokenizer, reply[index]):
                end = index
            elif reply[index] not in self._special:  # Decoding may skip it, and join two runs.
                break
        return reply[:end]

    def _without_markers(self, answer: str) -> str:
        parted = self._reasoning.part("", answer, is_whole=True) if self._reasoning else None
        if parted:
            return parted.text
        longest_first = sorted(self._special.values(), key=len, reverse=True)
        return re.sub("|".join(map(re.escape, longest_first)), "", answer)

    def _stops_of(self, row: Row) -> tuple[str, ...]:
        return (*row.options.stop, *self.stops)

    def _part(self, row: Row, reply: list[int], *, is_whole: bool = True) -> Parted:
        skips = row.options.skip_special_tokens
        if skips and self._reasoning:
            prompt = self._decode([] if self._has_own_sequence else row.ids, skips=False)
            marked = self._text_of(row, reply, skips=False)
            parted = self._reasoning.part(prompt, marked, is_whole=is_whole)
            if parted:
                return parted
        text = self._text_of(row, reply, skips=skips)
        if skips and row.options.separate_reasoning and self._markers and not self._reasoning:
            prompt_end = self._decode(row.ids[-TOKENS_OF_A_MARKER:], skips=False)
            stage = self._markers.stage_after(prompt_end)
            text, reasoning = self._markers.split(stage, text, is_whole=is_whole)
            header = self._markers.answer_header if row.options.grammar else ""
            return Parted("" if header.startswith(text) else text.removeprefix(header), reasoning)
        return Parted(text, None)

    def _text_of(self, row: Row, reply: list[int], *, skips: bool) -> str:
        """Decode a reply. One that continues a text keeps any space that it starts with."""
        stands_alone = row.is_chat or self._has_own_sequence
        return self._decode_after([] if stands_alone else row.ids, reply, skips=skips)

    def _decode_after(self, earlier: list[int], ids: list[int], *, skips: bool) -> str:
        context = earlier[-_CONTEXT_TOKENS:]
        before = self._decode(context, skips=skips)
        text = self._decode(context + ids, skips=skips)
        if text.startswith(before) and _PART_OF_A_CHARACTER not in before:
            return text[len(before) :]
        return self._decode(ids, skips=skips)

    def _decode(self, ids: list[int], *, skips: bool) -> str:
        text = self._tokenizer.decode(
            ids, skip_special_tokens=skips, clean_up_tokenization_spaces=False
        )
        return str(text)

    def _has_recent_stop(self, row: Row, reply: list[int], stops: tuple[str, ...]) -> bool:
        """Look for a stop in the last few tokens, to spare decoding them all at every step."""
        if not stops:
            return False
        most_tokens = max(len(stop.encode("utf-8", "replace")) for stop in stops)
        recent_ids = reply[-most_tokens - _CONTEXT_TOKENS :]
        recent = self._text_of(row, recent_ids, skips=row.options.skip_special_tokens)
        return any(stop in recent for stop in stops)


def _before_any_stop(text: str, stops: tuple[str, ...]) -> str:
    """The text up to its first stop, or up to an ending that may grow into one."""
    end = len(text)
    for stop in stops:
        if stop in text:
            end = min(end, text.index(stop))
        starts = range(max(0, len(text) - len(stop) + 1), end)
        end = next((start for start in starts if stop.startswith(text[start:])), end)
    return text[:end]
