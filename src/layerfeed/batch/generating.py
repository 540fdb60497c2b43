"""The work of continuing rows, for either engine."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from layerfeed.batch.decoding.reply import Reply
from layerfeed.batch.decoding.rules import NO_RULES, Rules
from layerfeed.batch.decoding.sampler import choose_tokens
from layerfeed.batch.engines.threaded.scoring import score_micro_batch
from layerfeed.batch.memory.estimate import chunk_options
from layerfeed.batch.rows import MicroBatch, Progress, Row
from layerfeed.batch.tokens.replies import Completion, ReplyDecoder, end_ids_of
from layerfeed.common.errors import NonFiniteError, OptionError
from layerfeed.models import traits
from layerfeed.models.running.streamed_model import StreamedModel

Finish = Callable[[Row, Completion | Exception], None]
# Whatever the checkpoint's defaults are, a prompt has one reply, and `ReplyDecoder` ends it.
_ONE_REPLY = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "stop_strings": None,
    "max_time": None,
}
# These would show `_choose` tokens that are only guesses.
_GUESSING = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")


def one_reply_options(decoder: ReplyDecoder) -> dict[str, Any]:
    """The arguments that make transformers' `generate` end each reply where the decoder does."""
    return {**_ONE_REPLY, "eos_token_id": decoder.end_ids or None}


class Generating:
    """Each row's `options` are its `Sampling`. `shared` are options of transformers for every row.

    The paged engine `start`s each row and runs the model itself. Where there is an `obstacle` to
    that, a micro-batch is one call of `generate`, whose tokens are chosen in the same way.
    """

    def __init__(self, model: StreamedModel, shared: Mapping[str, Any]) -> None:
        self._model = model
        self.decoder = ReplyDecoder(model, _end_ids_in(shared))
        self._rules = Rules.with_options(model, shared, self.decoder.end_ids)
        self.obstacle = traits.obstacle_to_own_cache(model)
        if model.generation_config.guidance_scale not in (None, 1):
            self.obstacle = "the generation config has a guidance_scale"

    def start(self, row: Row) -> Reply:
        reply = Reply(row, self.decoder, self._rules, row.ids)
        reply.append_forced()
        return reply

    def __call__(self, batch: MicroBatch, finish: Finish) -> None:
        rows = batch.rows_left()
        if self._model.config.is_encoder_decoder:
            for row in rows:  # Its decoder cannot be given replies of several lengths.
                row.progress = Progress()
        replies = []
        for row in rows:
            try:
                replies.append(Reply(row, self.decoder, self._rules, self._history_of(row)))
            except OptionError as error:
                finish(row, error)
        if unscored := [reply for reply in replies if reply.unscored]:
            score_micro_batch(self._model, batch, unscored)
        for reply in replies:
            if reply.is_done:
                finish(reply.row, reply.result())
        if unfinished := [reply for reply in replies if not reply.is_done]:
            _Generation(self._model, batch, unfinished, finish).run()

    def _history_of(self, row: Row) -> list[int]:
        if not self._model.config.is_encoder_decoder:
            return row.ids
        config = self._model.generation_config
        start = config.decoder_start_token_id
        return [int(config.bos_token_id if start is None else start)]


class _Generation:
    """One call of `generate` for a micro-batch. A row that has ended stays in it as padding."""

    def __init__(
        self, model: StreamedModel, batch: MicroBatch, replies: list[Reply], finish: Finish
    ) -> None:
        self._model = model
        self._batch = batch
        self._replies = replies
        self._finish = finish
        self._unfinished = dict(enumerate(replies))

    def run(self) -> None:
        model = self._model
        ids, mask = self._padded()
        pad_id = max(0, model.generation_config.pad_token_id or 0)
        model.generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.to(model.device),
            max_new_tokens=max(reply.row.tokens_left for reply in self._replies),
            logits_processor=LogitsProcessorList([self._choose]),
            stopping_criteria=StoppingCriteriaList([self._have_ended]),
            do_sample=False,
            pad_token_id=pad_id,
            eos_token_id=self._replies[0].end_ids or None,
            **_ONE_REPLY,
            **NO_RULES,
            **{name: None for name in _GUESSING if getattr(model.generation_config, name, None)},
            **chunk_options(self._batch.shape.chunk),
        )
        for reply in self._unfinished.values():
            reply.end()
            self._finish(reply.row, reply.result())

    def _choose(self, _: Tensor, logits: Tensor) -> Tensor:
        """A logits processor that leaves each row one token, and finishes the rows that end."""
        self._batch.has_prefilled = True
        numbers, replies = list(self._unfinished), list(self._unfinished.values())
        choices = choose_tokens(logits[numbers], replies, self._model.dtype, len(logits))
        tokens = [0] * len(logits)
        for number, reply, choice in zip(numbers, replies, choices, strict=True):
            if isinstance(choice, NonFiniteError):
                raise choice
            try:
                if isinstance(choice, Exception):
                    raise choice
                tokens[number] = choice[0]
                reply.append(*choice)
            except OptionError as error:
                self._finish(self._unfinished.pop(number).row, error)
                continue
            if reply.is_done:
                self._finish(self._unfinished.pop(number).row, reply.result())
            elif reply.row not in self._batch.unfinished:  # It was cancelled.
                del self._unfinished[number]
        chosen = torch.tensor(tokens, device=logits.device)[:, None]
        return torch.full_like(logits, -math.inf).scatter_(1, chosen, 0)

    def _have_ended(self, sequences: Tensor, *_: Any, **__: Any) -> Tensor:
        ended = [number not in self._unfinished for number in range(len(sequences))]
        return torch.tensor(ended, device=sequences.device)

    def _padded(self) -> tuple[Tensor, Tensor]:
        """The rows' ids and their mask, padded on the left, or on the right for an encoder."""
        pads_right = self._model.config.is_encoder_decoder
        rows = [reply.tokens for reply in self._replies]
        width = max(map(len, rows))
        ids = torch.tensor([tokens[:1] * width for tokens in rows])
        mask = torch.zeros_like(ids)
        for index, tokens in enumerate(rows):
            start = 0 if pads_right else width - len(tokens)
            columns = slice(start, start + len(tokens))
            ids[index, columns] = torch.tensor(tokens)
            mask[index, columns] = 1
        return ids, mask


def _end_ids_in(shared: Mapping[str, Any]) -> set[int] | None:
    if "eos_token_id" not in shared:
        return None
    try:
        return end_ids_of(GenerationConfig(eos_token_id=shared["eos_token_id"]))
    except (RuntimeError, TypeError, ValueError) as error:
        raise OptionError(f"transformers refuses eos_token_id: {error}") from None
