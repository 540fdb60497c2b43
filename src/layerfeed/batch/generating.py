"""The work of continuing rows."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from layerfeed.batch.memory.estimate import chunk_options
from layerfeed.batch.rows import MicroBatch, Row
from layerfeed.batch.sampling import RowSampler
from layerfeed.batch.tokens.replies import Completion, ReplyDecoder, end_ids_of
from layerfeed.common.errors import OptionError
from layerfeed.models import compat
from layerfeed.models.running.streamed_model import StreamedModel

# These would take padding, or another row's limit, for the row's own.
_BY_POSITION = ("min_length", "forced_eos_token_id", "forced_bos_token_id", "no_repeat_ngram_size")
# Whatever the checkpoint's defaults are, a prompt has one reply, and `ReplyDecoder` ends it.
_ONE_REPLY = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "stop_strings": None,
    "max_time": None,
}


def one_reply_options(decoder: ReplyDecoder) -> dict[str, Any]:
    """The arguments that make transformers' `generate` end each reply where the decoder does."""
    return {**_ONE_REPLY, "eos_token_id": decoder.end_ids or None}


class Generating:
    """The work of continuing a micro-batch, with one `generate` for all of its rows.

    Each row's `options` are its `Sampling`. `shared` are options of transformers for every row.
    """

    def __init__(self, model: StreamedModel, shared: Mapping[str, Any]) -> None:
        config = copy.deepcopy(model.generation_config)
        try:
            config.update(**shared)
            end_ids = end_ids_of(config) if "eos_token_id" in shared else None
            if shared:  # A bad value is the caller's fault, and not that of the first row.
                compat.check_logits_options(model, copy.deepcopy(config))
        except (RuntimeError, TypeError, ValueError) as error:
            raise OptionError(f"transformers refuses {', '.join(shared)}: {error}") from None

        self.counts_positions = any(getattr(config, name, None) for name in _BY_POSITION)
        self._model = model
        self.decoder = ReplyDecoder(model, end_ids)
        self._options = {
            **shared,
            **one_reply_options(self.decoder),
            "do_sample": False,  # `RowSampler` draws for each row.
            "pad_token_id": max(0, config.pad_token_id or 0),
        }

    def __call__(self, batch: MicroBatch, finish: Callable[[Row, Completion], None]) -> None:
        rows = batch.rows
        ids, mask = self._pad(rows, batch.shape.prompt)
        replies: list[list[int]] = [[] for _ in rows]
        is_done = [False] * len(rows)

        def note_tokens(sequences: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            """A stopping criterion that also finishes each row as soon as it ends."""
            batch.has_prefilled = True
            for index, token in enumerate(sequences[:, -1].tolist()):
                if is_done[index]:
                    continue
                replies[index].append(token)
                completion = self.decoder.completion_if_ended(rows[index], replies[index])
                if completion:
                    is_done[index] = True
                    finish(rows[index], completion)
            return torch.tensor(is_done, device=sequences.device)

        sampler = RowSampler([row.options for row in rows])
        self._model.generate(
            input_ids=ids.to(self._model.device),
            attention_mask=mask.to(self._model.device),
            max_new_tokens=batch.shape.new,
            logits_processor=LogitsProcessorList([sampler]),
            stopping_criteria=StoppingCriteriaList([note_tokens]),
            **self._options,
            **chunk_options(batch.shape.chunk),
        )
        for row, reply, done in zip(rows, replies, is_done, strict=True):
            if not done:
                finish(row, self.decoder.completion(row, reply))

    def _pad(self, rows: list[Row], width: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows' ids and their mask, padded on the left, or on the right for an encoder."""
        pads_right = self._model.config.is_encoder_decoder
        # Padded with a token of its own, a row looks no different to a repetition penalty.
        ids = torch.tensor([[row.ids[0]] * width for row in rows])
        mask = torch.zeros_like(ids)
        for index, row in enumerate(rows):
            start = 0 if pads_right else width - len(row.ids)
            columns = slice(start, start + len(row.ids))
            ids[index, columns] = torch.tensor(row.ids)
            mask[index, columns] = 1
        return ids, mask
