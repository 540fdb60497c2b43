"""A predictor for Ray Data's `map_batches`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from layerfeed.api.auto_model import AutoModel
from layerfeed.batch.admission import TooLargeError
from layerfeed.batch.generation import Generating
from layerfeed.batch.prompts import check_model, encode
from layerfeed.batch.rows import Row
from layerfeed.batch.runner import Runner
from layerfeed.batch.sampling import NAMES, Sampling, token_count
from layerfeed.common.errors import LayerfeedError, OptionError

__all__ = ["Predictor"]
_LIMITS = ("max_tokens", "max_new_tokens")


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
        Sampling.parse(self._defaults)
        token_count(self._defaults, "max_tokens")
        self._continues = should_continue_on_error
        self._model = AutoModel.from_pretrained(source, **options)
        check_model(self._model)
        self._work = Generating(self._model, {})

    def __call__(self, batch: Any) -> dict[str, Any]:
        """`batch` is a dict of columns, a pandas frame or an Arrow table."""
        columns = batch.to_pydict() if hasattr(batch, "to_pydict") else dict(batch)
        if not (prompts := [list(columns[k]) for k in ("messages", "prompt") if k in columns]):
            raise OptionError('The dataset needs a column "messages" or "prompt". Rename yours.')
        count = len(prompts[0])
        settings = list(columns.get("sampling_params", [None] * count))
        results: list[Any] = [None] * count
        rows = []
        for index in range(count):
            try:
                prompt = next((each[index] for each in prompts if each[index] is not None), None)
                rows.append(self._row(index, prompt, settings[index]))
            except OptionError as error:
                results[index] = self._failure(error)
        with Runner(self._model, self._work, sorted(rows, key=lambda row: -len(row.ids))) as runner:
            for row, result in (each for finished in runner for each in finished):
                if isinstance(result, TooLargeError):
                    raise result
                results[row.key] = (
                    self._failure(result) if isinstance(result, Exception) else result
                )
        added = {
            "generated_text": [getattr(result, "text", "") for result in results],
            "finish_reason": [getattr(result, "finish_reason", "error") for result in results],
        }
        if self._continues:
            added["__inference_error__"] = [r if isinstance(r, str) else "" for r in results]
        return columns | {name: np.array(values, dtype=object) for name, values in added.items()}

    def _row(self, index: int, prompt: Any, settings: Any) -> Row:
        fields = self._defaults | _given(settings)
        sampling = Sampling.parse(fields, self._model.generation_config)
        return Row(index, encode(self._model, prompt), token_count(fields, "max_tokens"), sampling)

    def _failure(self, error: Exception) -> str:
        if self._continues:
            return str(error)
        raise LayerfeedError(
            f"A row failed: {error} To go on past such rows, pass should_continue_on_error=True."
        ) from error


def _given(settings: Any) -> dict[str, Any]:
    """Arrow gives every row every key, with None for those that it lacks."""
    if not isinstance(settings, Mapping | None):
        raise OptionError("sampling_params must be a dict.")
    given = {
        "max_tokens" if name in _LIMITS else name: value.tolist()
        if hasattr(value, "tolist")
        else value
        for name, value in (settings or {}).items()
        if value is not None
    }
    if unknown := given.keys() - {"max_tokens", *NAMES}:
        raise OptionError(
            f"sampling_params has {min(unknown)!r}, which is not supported. Remove it."
        )
    return given
