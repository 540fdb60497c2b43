"""`layerfeed.generate_batch`."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from layerfeed.batch.admission import MicroBatch, Row
from layerfeed.batch.prompts import CONTEXT_TOKENS, check_model, decode, encode_each
from layerfeed.batch.runner import in_order
from layerfeed.batch.sampling import NAMES, RowSampler, Sampling, token_count
from layerfeed.common.errors import OptionError
from layerfeed.models import compat

# These hold for each row as they would for that row alone.
_FOR_GENERATE = (
    *("eos_token_id", "min_new_tokens", "repetition_penalty"),
    *("bad_words_ids", "sequence_bias", "suppress_tokens"),
)
_BY_POSITION = ("min_length", "forced_eos_token_id", "forced_bos_token_id", "no_repeat_ngram_size")


@dataclass(frozen=True, kw_only=True)
class Completion:
    """`token_ids` are all the new ones. `text` has no special tokens, and ends before a stop."""

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]


def generate_batch(
    model: Any, prompts: Iterable[Any], *, max_new_tokens: int, **sampling: Any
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
    check_model(model)
    if unknown := sorted(sampling.keys() - {*NAMES, *_FOR_GENERATE}):
        known = ", ".join((*NAMES, *_FOR_GENERATE))
        raise OptionError(f"generate_batch does not take {unknown[0]!r}. It takes: {known}.")
    count = token_count({"max_new_tokens": max_new_tokens}, "max_new_tokens")
    options = Sampling.parse(sampling, model.generation_config)
    rows = [
        Row(index, ids, count, replace(options, seed=options.seed + index))
        for index, ids in enumerate(encode_each(model, prompts, "prompts"))
    ]
    shared = {name: sampling[name] for name in _FOR_GENERATE if name in sampling}
    return in_order(model, Generating(model, shared), rows)


class Generating:
    """The work on a micro-batch. Each row's `options` are its `Sampling`."""

    def __init__(self, model: Any, shared: Mapping[str, Any]) -> None:
        self._model, self._tokenizer = model, model.tokenizer
        self._config = copy.deepcopy(model.generation_config)
        try:
            self._config.update(**shared)
            ends = self._config.eos_token_id
            self._ends = set(torch.as_tensor([] if ends is None else ends).flatten().tolist())
            if shared:  # A bad value is the caller's fault, and not that of the first row.
                compat.check_logits_options(model, copy.deepcopy(self._config))
        except (RuntimeError, TypeError, ValueError) as error:
            raise OptionError(f"transformers refuses {', '.join(shared)}: {error}") from None
        stops = self._config.stop_strings or ()
        self._stops = (stops,) if isinstance(stops, str) else tuple(stops)
        self._special = {
            number: str(token)
            for number, token in getattr(self._tokenizer, "added_tokens_decoder", {}).items()
            if token.special
        }
        # These would take padding, or another row's limit, for the row's own.
        self.counts_positions = any(getattr(self._config, name, None) for name in _BY_POSITION)
        pad = self._config.pad_token_id
        # Sampling and stopping are done for each row, whatever the checkpoint's defaults are.
        self._fixed: dict[str, Any] = {"do_sample": False, "num_beams": 1, **shared}
        self._fixed |= {"num_return_sequences": 1, "return_dict_in_generate": False}
        self._fixed |= {"stop_strings": None, "max_time": None}
        self._fixed |= {"pad_token_id": pad if pad is not None and pad >= 0 else 0}

    def __call__(self, batch: MicroBatch, finish: Callable[[Row, Any], None]) -> None:
        rows, width, chunk = batch.rows, batch.shape.prompt, batch.shape.chunk
        on_left = not self._model.config.is_encoder_decoder
        # Padded with a token of its own, a row looks no different to a repetition penalty.
        ids = torch.tensor([[row.ids[0]] * width for row in rows])
        mask = torch.zeros_like(ids)
        for index, row in enumerate(rows):
            span = slice(width - len(row.ids), None) if on_left else slice(len(row.ids))
            ids[index, span], mask[index, span] = torch.tensor(row.ids), 1
        tokens: list[list[int]] = [[] for _ in rows]
        done = [False] * len(rows)

        def note_tokens(sequences: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            batch.has_prefilled = True
            for index, token in enumerate(sequences[:, -1].tolist()):
                if not done[index]:
                    tokens[index].append(token)
                    if completion := self._completion(rows[index], tokens[index]):
                        done[index] = True
                        finish(rows[index], completion)
            return torch.tensor(done, device=sequences.device)

        self._model.generate(
            input_ids=ids.to(self._model.device),
            attention_mask=mask.to(self._model.device),
            max_new_tokens=batch.shape.new,
            logits_processor=LogitsProcessorList([RowSampler([row.options for row in rows])]),
            stopping_criteria=StoppingCriteriaList([note_tokens]),
            **self._fixed | ({"prefill_chunk_size": chunk, "use_cache": True} if chunk else {}),
        )
        for row, new, is_done in zip(rows, tokens, done, strict=True):
            if not is_done:  # Some rule of the model's own ended it.
                finish(
                    row, Completion(text=self._text(row, new), token_ids=new, finish_reason="stop")
                )

    def _completion(self, row: Row, new: list[int]) -> Completion | None:
        stops = (*row.options.stop, *self._stops)
        ended = new[-1] in self._ends or self._special.get(new[-1]) in stops
        if not (ended or len(new) >= row.max_new_tokens):
            longest = max((len(stop.encode("utf-8", "replace")) for stop in stops), default=0)
            recent = self._text(row, new[-longest - CONTEXT_TOKENS :]) if stops else ""
            if not any(stop in recent for stop in stops):
                return None
        text = self._text(row, new[:-1] if ended else new)
        if found := [text.index(stop) for stop in stops if stop in text]:
            return Completion(text=text[: min(found)], token_ids=new, finish_reason="stop")
        if ended or len(new) >= row.max_new_tokens:
            return Completion(text=text, token_ids=new, finish_reason="stop" if ended else "length")
        return None

    def _text(self, row: Row, new: list[int]) -> str:
        context = [] if self._model.config.is_encoder_decoder else row.ids[-CONTEXT_TOKENS:]
        before, text = (decode(self._tokenizer, ids) for ids in (context, context + new))
        if text.startswith(before) and "\ufffd" not in before:
            return text[len(before) :]
        return decode(self._tokenizer, new)
