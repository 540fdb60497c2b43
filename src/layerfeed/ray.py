"""A predictor for Ray Data's `map_batches`."""

import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from layerfeed.api.auto_model import AutoModel
from layerfeed.batch.admission import TooLargeError
from layerfeed.batch.generation import Completion, Generating
from layerfeed.batch.prompts import check_model, encode
from layerfeed.batch.rows import Row
from layerfeed.batch.runner import Runner
from layerfeed.batch.sampling import NAMES, Sampling, token_count
from layerfeed.common.errors import LayerfeedError, OptionError

__all__ = ["Predictor"]
_PROMPT_COLUMNS = ("messages", "prompt")


class Predictor:
    """Holds one streamed model for the life of a Ray actor.

    A row has `messages` or `prompt`, and may have `sampling_params`. It gains `generated_text` and
    `finish_reason`. A batch shares its passes over the weights, so make batches large.

    Args:
        source: As in `AutoModel.from_pretrained`.
        max_new_tokens: For rows whose `sampling_params` have no `max_tokens`.
        sampling_params: Defaults for `temperature`, `top_p`, `top_k`, `seed` and `stop`.
        should_continue_on_error: Put a bad row's error in `__inference_error__`, and not raise it.
        **options: As in `AutoModel.from_pretrained`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        max_new_tokens: int = 256,
        sampling_params: Mapping[str, Any] | None = None,
        should_continue_on_error: bool = False,
        **options: Any,
    ) -> None:
        self._defaults = {"max_tokens": max_new_tokens} | _given(sampling_params)
        # Bad defaults should fail now, and not on every row.
        Sampling.parse(self._defaults)
        token_count(self._defaults, "max_tokens")
        self._continues = should_continue_on_error
        self._model = AutoModel.from_pretrained(source, **options)
        check_model(self._model)
        self._work = Generating(self._model, {})

    def __call__(self, batch: Any) -> dict[str, Any]:
        """Continue each row of a dict of columns, a pandas frame or an Arrow table."""
        columns = batch.to_pydict() if hasattr(batch, "to_pydict") else dict(batch)
        prompts = _prompts(columns)
        settings = list(columns.get("sampling_params", [None] * len(prompts)))
        texts = np.full(len(prompts), "", dtype=object)
        reasons = np.full(len(prompts), "error", dtype=object)
        errors = np.full(len(prompts), "", dtype=object)
        for index, result in self._results(prompts, settings):
            if isinstance(result, Completion):
                texts[index] = result.text
                reasons[index] = result.finish_reason
            else:
                errors[index] = result

        added = {"generated_text": texts, "finish_reason": reasons}
        if self._continues:
            added["__inference_error__"] = errors
        return columns | added

    def _results(
        self, prompts: list[object], settings: list[object]
    ) -> list[tuple[int, Completion | str]]:
        """Run the prompts, and return each one's index with its completion or its error message."""
        results: list[tuple[int, Completion | str]] = []
        rows = []
        for index, prompt in enumerate(prompts):
            try:
                rows.append(self._row(index, prompt, settings[index]))
            except OptionError as error:
                results.append((index, self._message_or_raise(error)))

        longest_first = sorted(rows, key=lambda row: -len(row.ids))
        with Runner(self._model, self._work, longest_first) as runner:
            for row, result in itertools.chain.from_iterable(runner):
                if isinstance(result, TooLargeError):  # The machine's fault, and not the row's.
                    raise result
                if isinstance(result, Exception):
                    results.append((row.key, self._message_or_raise(result)))
                else:
                    results.append((row.key, result))
        return results

    def _row(self, index: int, prompt: object, settings: object) -> Row:
        fields = self._defaults | _given(settings)
        sampling = Sampling.parse(fields, self._model.generation_config)
        return Row(index, encode(self._model, prompt), token_count(fields, "max_tokens"), sampling)

    def _message_or_raise(self, error: Exception) -> str:
        if self._continues:
            return str(error)
        raise LayerfeedError(
            f"A row failed: {error} To go on past such rows, pass should_continue_on_error=True."
        ) from error


def _prompts(columns: Mapping[str, Any]) -> list[object]:
    """Each row's `messages`, or its `prompt` if it has none."""
    present = [list(columns[name]) for name in _PROMPT_COLUMNS if name in columns]
    if not present:
        raise OptionError('The dataset needs a column "messages" or "prompt". Rename yours.')
    prompts = []
    for cells in zip(*present, strict=True):
        filled = [cell for cell in cells if cell is not None]
        prompts.append(filled[0] if filled else None)
    return prompts


def _given(settings: object) -> dict[str, Any]:
    """Check the names in `sampling_params`, and return those that are set, as Python values."""
    if settings is None:
        return {}
    if not isinstance(settings, Mapping):
        raise OptionError("sampling_params must be a dict.")
    given = {}
    for name, value in settings.items():
        if value is None:  # Arrow gives every row every key.
            continue
        if name == "max_new_tokens":
            name = "max_tokens"
        given[name] = value.tolist() if hasattr(value, "tolist") else value
    unknown = given.keys() - {"max_tokens", *NAMES}
    if unknown:
        raise OptionError(
            f"sampling_params has {min(unknown)!r}, which is not supported. Remove it."
        )
    return given
