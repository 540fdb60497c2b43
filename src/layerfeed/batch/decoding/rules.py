"""The rules of a generation config, such as `min_new_tokens`, for each row as if it ran alone."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from layerfeed.batch.rows import Row
from layerfeed.common.errors import OptionError
from layerfeed.models import compat
from layerfeed.models.running.streamed_model import StreamedModel

_OF_TRANSFORMERS = (
    *("sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "encoder_repetition_penalty"),
    *("exponential_decay_length_penalty", "remove_invalid_values", "watermarking_config"),
)
# The sampler applies the first to all rows at once, and the second changes no choice.
_LEFT_OUT = ("repetition_penalty", "renormalize_logits")
NO_RULES: dict[str, Any] = dict.fromkeys((*_OF_TRANSFORMERS, *_LEFT_OUT))
"""The arguments that keep `generate` from applying them a second time."""


class Rules:
    """Makes transformers' own logits processors for each row, if the config asks for any."""

    def __init__(self, model: PreTrainedModel, config: GenerationConfig) -> None:
        penalty = config.repetition_penalty
        if penalty is not None and not (isinstance(penalty, int | float) and penalty > 0):
            raise ValueError(f"{penalty!r} is not a number above 0.")
        self.repetition_penalty = float(penalty or 1)
        self._device = model.device
        self._vocabulary = getattr(model.get_output_embeddings(), "out_features", 0)
        self._config = copy.deepcopy(config)
        for name in (*_LEFT_OUT, "guidance_scale"):  # Only `generate` can do guidance.
            setattr(self._config, name, None)
        self._config.do_sample = False
        if config.min_new_tokens is not None:  # As in `generate`.
            self._config.min_length = None

        self._make = compat.processor_maker(model, self._config)
        if self._make is None and any(getattr(config, name, None) for name in _OF_TRANSFORMERS):
            raise compat.MAKE_PROCESSORS.error()
        if not self.for_row(Row(None, [0], 1), 1):  # This also checks the values.
            self._make = None

    @classmethod
    def with_options(
        cls, model: StreamedModel, options: Mapping[str, Any], end_ids: list[int]
    ) -> "Rules":
        """The model's rules, changed by a caller's options."""
        config = copy.deepcopy(model.generation_config)
        try:
            config.update(**{**options, "eos_token_id": end_ids or None})
            return cls(model, config)
        except (RuntimeError, TypeError, ValueError) as error:
            what = ", ".join(options) or "the model's generation config"
            raise OptionError(f"transformers refuses {what}: {error}") from None

    def for_row(self, row: Row, history: int) -> Any:
        """The processors for a reply that follows this many tokens. There may be none."""
        if self._make is None:
            return []
        config = copy.copy(self._config)
        config.max_length = history + row.max_new_tokens
        return self._make(
            generation_config=config,
            input_ids_seq_length=history,
            encoder_input_ids=torch.tensor([row.ids], device=self._device),
        )

    def bans(self, processors: Any, history: list[int], token: int) -> bool:
        """Whether a row's processors keep this token from coming next."""
        ids = torch.tensor([history], device=self._device)
        scores = torch.zeros((1, self._vocabulary), device=self._device)
        return bool(processors(ids, scores)[0, token] == -torch.inf)
