"""A predictor for Ray Data's `map_batches`."""

import itertools
import logging
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from layerfeed.api.auto_model import open_for_batch
from layerfeed.batch.admission import TooLargeError
from layerfeed.batch.generating import Generating
from layerfeed.batch.rows import Row
from layerfeed.batch.runner import Runner
from layerfeed.batch.sampling import NAMES, Sampling, token_count
from layerfeed.batch.tokens.prompts import PromptEncoder, check_model
from layerfeed.batch.tokens.replies import Completion
from layerfeed.common.errors import LayerfeedError, OptionError

__all__ = ["Predictor"]
log = logging.getLogger("layerfeed")
_PROMPT_COLUMNS = ("messages", "prompt")


class Predictor:
    """Holds one streamed model for the life of a Ray actor.

    A row has `messages` or `prompt`, and may have `sampling_params`. It gains `generated_text` and
    `finish_reason`, and `generated_reasoning` if the model sets its reasoning apart. A batch shares
    its passes over the weights, so make batches large.

    Args:
        source: As in `AutoModel.from_pretrained`.
        max_new_tokens: For rows whose `sampling_params` have no `max_tokens`.
        sampling_params: Defaults for `temperature`, `top_p`, `top_k`, `seed`, `stop` and
            `skip_special_tokens`.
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
        self._model = open_for_batch(source, options, rows=256)  # Ray does not tell a batch's size.
        check_model(self._model)
        self._encoder = PromptEncoder(self._model)
        self._work = Generating(self._model, {})
        _warn_of_few_resources(self._model.device, chose_device="device" in options)

    def __call__(self, batch: Any) -> dict[str, Any]:
        """Continue each row of a dict of columns, a pandas frame or an Arrow table."""
        columns = batch.to_pydict() if hasattr(batch, "to_pydict") else dict(batch)
        prompts = _prompts(columns)
        settings = list(columns.get("sampling_params", [None] * len(prompts)))
        texts = np.full(len(prompts), "", dtype=object)
        reasonings = np.full(len(prompts), "", dtype=object)
        reasons = np.full(len(prompts), "error", dtype=object)
        errors = np.full(len(prompts), "", dtype=object)
        for index, result in self._results(prompts, settings):
            if isinstance(result, Completion):
                texts[index] = result.text
                reasonings[index] = result.reasoning or ""
                reasons[index] = result.finish_reason
            else:
                errors[index] = result

        added = {"generated_text": texts, "finish_reason": reasons}
        if self._work.decoder.parts_reasoning:
            added["generated_reasoning"] = reasonings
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

        self._encoder.warn_past_context(rows)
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
        ids, is_chat = self._encoder.encode(prompt)
        return Row(index, ids, token_count(fields, "max_tokens"), sampling, is_chat)

    def _message_or_raise(self, error: Exception) -> str:
        if self._continues:
            return str(error)
        raise LayerfeedError(
            f"A row failed: {error} To go on past such rows, pass should_continue_on_error=True."
        ) from error


def _warn_of_few_resources(device: torch.device, *, chose_device: bool) -> None:
    """Ray gives an actor one core and no GPU, unless `map_batches` asks for more."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return
    context = ray.get_runtime_context()
    if context.get_actor_id() is None:
        return
    assigned = context.get_assigned_resources()
    node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    present = node["Resources"]

    wants_gpu = device.type == "cuda" or not chose_device
    if wants_gpu and present.get("GPU") and not assigned.get("GPU"):
        log.warning("Ray gave this actor no GPU of its own. Pass num_gpus=1 to map_batches.")
    elif device.type == "cpu" and torch.get_num_threads() == 1 < present.get("CPU", 1):
        log.warning(
            "This actor computes on one of the machine's %d cores. To use more, pass num_cpus to "
            "map_batches, and leave OMP_NUM_THREADS unset.",
            present["CPU"],
        )


def _is_missing(cell: object) -> bool:
    """Whether a cell is empty. pandas writes that as NaN, or as NA in the frames of Ray."""
    not_available = getattr(sys.modules.get("pandas"), "NA", None)
    return cell is None or cell is not_available or (isinstance(cell, float) and math.isnan(cell))


def _prompts(columns: Mapping[str, Any]) -> list[object]:
    """Each row's `messages`, or its `prompt` if it has none."""
    present = [list(columns[name]) for name in _PROMPT_COLUMNS if name in columns]
    if not present:
        raise OptionError('The dataset needs a column "messages" or "prompt". Rename yours.')
    prompts = []
    for cells in zip(*present, strict=True):
        filled = [cell for cell in cells if not _is_missing(cell)]
        prompts.append(filled[0] if filled else None)
    return prompts


def _given(settings: object) -> dict[str, Any]:
    """Check the names in `sampling_params`, and return those that are set, as Python values."""
    if _is_missing(settings):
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
