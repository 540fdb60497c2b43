"""From new tokens to a reply: where it ends, and what its text is.

Every command and function that returns or prints a reply comes here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from transformers import GenerationConfig

from layerfeed.batch.rows import Row, TokenScore
from layerfeed.batch.tokens.reasoning import Parted, ReasoningParser
from layerfeed.models.running.streamed_model import StreamedModel

_CONTEXT_TOKENS = 4  # The end of a prompt decides whether what follows keeps a leading space.
_PART_OF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What the model wrote after one prompt.

    `token_ids` are all the new ones. `text` has no special tokens, and ends before a stop. Where
    the model sets its reasoning apart with special tokens, that is in `reasoning` alone.
    """

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    reasoning: str | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None


def end_ids_of(config: GenerationConfig) -> set[int]:
    """The tokens at which this config ends a reply."""
    if config.eos_token_id is None:
        return set()
    return set(torch.as_tensor(config.eos_token_id).flatten().tolist())


class ReplyDecoder:
    """Decodes the replies of one model. Each row's `options` are its `Sampling`.

    A reply ends at one of `end_ids`. By default those are the generation config's and the
    tokenizer's own, which a fine-tune often changes without the config.
    """

    def __init__(self, model: StreamedModel, end_ids: set[int] | None = None) -> None:
        config = model.generation_config
        tokenizer = model.tokenizer
        if end_ids is None:
            end_ids = end_ids_of(config)
            if tokenizer.eos_token_id is not None:
                end_ids.add(tokenizer.eos_token_id)
        self.end_ids = sorted(end_ids)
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
        if row.options.logprobs is None:
            return completion
        return replace(
            completion,
            logprobs=[each.logprob for each in scores],
            top_logprobs=[dict(zip(e.top_ids, e.top_logprobs, strict=True)) for e in scores],
        )

    def so_far(self, row: Row, reply: list[int]) -> Parted:
        """As much of an unfinished reply as later tokens cannot change."""
        text, reasoning = self._part(row, reply, is_whole=False)
        text = text.rstrip(_PART_OF_A_CHARACTER)
        beginnings = (stop[:end] for stop in self._stops_of(row) for end in range(1, len(stop)))
        held_back = max((len(each) for each in beginnings if text.endswith(each)), default=0)
        reasoning = reasoning and reasoning.rstrip(_PART_OF_A_CHARACTER)
        return Parted(text[: len(text) - held_back], reasoning)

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
        return Parted(self._text_of(row, reply, skips=skips), None)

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
