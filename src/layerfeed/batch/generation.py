"""Continuing many prompts: `layerfeed.generate_batch`."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from layerfeed.batch.memory.estimate import MemoryEstimate, chunk_options
from layerfeed.batch.prompts import CONTEXT_TOKENS, check_model, decode, encode_each
from layerfeed.batch.rows import MicroBatch, Row
from layerfeed.batch.runner import run_in_order
from layerfeed.batch.sampling import NAMES, RowSampler, Sampling, token_count
from layerfeed.common.errors import OptionError
from layerfeed.models import compat
from layerfeed.models.running.streamed_model import StreamedModel

# These go on to transformers, and hold for each row as they would for that row alone.
_SHARED_OPTIONS = (
    "eos_token_id",
    "min_new_tokens",
    "repetition_penalty",
    "bad_words_ids",
    "sequence_bias",
    "suppress_tokens",
)
# These would take padding, or another row's limit, for the row's own.
_BY_POSITION = ("min_length", "forced_eos_token_id", "forced_bos_token_id", "no_repeat_ngram_size")
# Sampling and stopping are done for each row, whatever the checkpoint's defaults are.
_PLAIN_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "stop_strings": None,
    "max_time": None,
}


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What the model wrote after one prompt.

    `token_ids` are all the new ones. `text` has no special tokens, and ends before a stop.
    """

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]


def generate_batch(
    model: StreamedModel, prompts: Iterable[Any], *, max_new_tokens: int, **sampling: Any
) -> list[Completion]:
    """Continue many prompts with shared passes over the weights, and return them in order.

    Args:
        model: From `AutoModel.from_pretrained`.
        prompts: Strings, lists of chat messages, or lists of token ids.
        max_new_tokens: For each prompt.
        **sampling: It is greedy unless `do_sample`, `temperature`, `top_p` or `top_k` is given.
            Prompt i draws from `seed + i`. `stop` is a string or a list of them. `eos_token_id`,
            `min_new_tokens`, `repetition_penalty`, `bad_words_ids`, `sequence_bias` and
            `suppress_tokens` are as in transformers.
    """
    return generate_within(model, prompts, max_new_tokens, sampling, memory=None)


def generate_within(
    model: StreamedModel,
    prompts: Iterable[Any],
    max_new_tokens: int,
    options: Mapping[str, Any],
    memory: MemoryEstimate | None,
) -> list[Completion]:
    """Do as `generate_batch` does, within the given memory. With None, the memory is measured."""
    check_model(model)
    _check_names(options)
    limit = token_count({"max_new_tokens": max_new_tokens}, "max_new_tokens")
    sampling = Sampling.parse(options, model.generation_config)
    rows = [
        Row(index, ids, limit, replace(sampling, seed=sampling.seed + index))
        for index, ids in enumerate(encode_each(model, prompts, "prompts"))
    ]
    shared = {name: options[name] for name in _SHARED_OPTIONS if name in options}
    return run_in_order(model, Generating(model, shared), rows, memory)


def _check_names(options: Mapping[str, Any]) -> None:
    known = (*NAMES, *_SHARED_OPTIONS)
    unknown = options.keys() - known
    if unknown:
        raise OptionError(
            f"generate_batch does not take {min(unknown)!r}. It takes: {', '.join(known)}."
        )


class Generating:
    """The work of continuing a micro-batch, with one `generate` for all of its rows.

    Each row's `options` are its `Sampling`. `shared` are options of transformers for every row.
    """

    def __init__(self, model: StreamedModel, shared: Mapping[str, Any]) -> None:
        config = copy.deepcopy(model.generation_config)
        try:
            config.update(**shared)
            end_ids = _end_ids(config)
            if shared:  # A bad value is the caller's fault, and not that of the first row.
                compat.check_logits_options(model, copy.deepcopy(config))
        except (RuntimeError, TypeError, ValueError) as error:
            raise OptionError(f"transformers refuses {', '.join(shared)}: {error}") from None

        self.counts_positions = any(getattr(config, name, None) for name in _BY_POSITION)
        self._model = model
        self._stopper = _Stopper(model, end_ids, config.stop_strings)
        pad_id = max(0, config.pad_token_id or 0)
        self._options = {**shared, **_PLAIN_GREEDY, "pad_token_id": pad_id}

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
                completion = self._stopper.completion_if_ended(rows[index], replies[index])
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
            if not done:  # Some rule of the model's own ended it.
                text = self._stopper.text_of(row, reply)
                finish(row, Completion(text=text, token_ids=reply, finish_reason="stop"))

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


def _end_ids(config: GenerationConfig) -> set[int]:
    if config.eos_token_id is None:
        return set()
    return set(torch.as_tensor(config.eos_token_id).flatten().tolist())


class _Stopper:
    """Decides where a row's reply ends, and what its text is."""

    def __init__(
        self, model: StreamedModel, end_ids: set[int], stops: str | Iterable[str] | None
    ) -> None:
        self._tokenizer = model.tokenizer
        self._continues_prompt = not model.config.is_encoder_decoder
        self._end_ids = end_ids
        self._stops = (stops,) if isinstance(stops, str) else tuple(stops or ())
        # The text leaves these out, so a stop that is one of them must be found by its id.
        added = getattr(self._tokenizer, "added_tokens_decoder", {})
        self._special = {number: str(token) for number, token in added.items() if token.special}

    def completion_if_ended(self, row: Row, reply: list[int]) -> Completion | None:
        """The row's completion, if the reply's latest token is its last."""
        stops = (*row.options.stop, *self._stops)
        is_end_token = reply[-1] in self._end_ids or self._special.get(reply[-1]) in stops
        is_at_limit = len(reply) >= row.max_new_tokens
        if not (is_end_token or is_at_limit or self._has_recent_stop(row, reply, stops)):
            return None

        text = self.text_of(row, reply[:-1] if is_end_token else reply)
        cuts = [text.index(stop) for stop in stops if stop in text]
        if cuts:
            return Completion(text=text[: min(cuts)], token_ids=reply, finish_reason="stop")
        if is_end_token:
            return Completion(text=text, token_ids=reply, finish_reason="stop")
        if is_at_limit:
            return Completion(text=text, token_ids=reply, finish_reason="length")
        return None

    def text_of(self, row: Row, reply: list[int]) -> str:
        """Decode a reply as it reads after its prompt, with any space that it starts with."""
        context = row.ids[-CONTEXT_TOKENS:] if self._continues_prompt else []
        before = decode(self._tokenizer, context)
        text = decode(self._tokenizer, context + reply)
        if text.startswith(before) and "\ufffd" not in before:
            return text[len(before) :]
        return decode(self._tokenizer, reply)

    def _has_recent_stop(self, row: Row, reply: list[int], stops: tuple[str, ...]) -> bool:
        """Look for a stop in the last few tokens, to spare decoding them all at every step."""
        if not stops:
            return False
        most_tokens = max(len(stop.encode("utf-8", "replace")) for stop in stops)
        recent = self.text_of(row, reply[-most_tokens - CONTEXT_TOKENS :])
        return any(stop in recent for stop in stops)
