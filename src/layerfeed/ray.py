"""A predictor for Ray Data's `map_batches`."""

import itertools
import logging
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from layerfeed.api.auto_model import open_for_batch
from layerfeed.batch.engines.oversize import TooLargeError
from layerfeed.batch.generating import Generating
from layerfeed.batch.grammars import answers
from layerfeed.batch.openai.choices import with_json_arguments
from layerfeed.batch.options.aliases import FORMAT_NAMES, with_own_names
from layerfeed.batch.options.asked import NAMES, Asked
from layerfeed.batch.options.sampling import Sampling, token_count
from layerfeed.batch.rows import Row
from layerfeed.batch.runner import Runner, in_best_order
from layerfeed.batch.tokens.prompts import Prompt, PromptEncoder, check_model
from layerfeed.batch.tokens.replies import Completion
from layerfeed.common.errors import LayerfeedError, OptionError

__all__ = ["Predictor"]
log = logging.getLogger("layerfeed")
_PROMPT_COLUMNS = ("messages", "prompt")
_NAMES = {*NAMES, *FORMAT_NAMES, "max_tokens", "top_logprobs"}
# A row of the batch by its index, with one of its completions or with the message of its error.
_Result = tuple[int, Completion | str]


class Predictor:
    """Holds one streamed model for the life of a Ray actor.

    A row has `messages` or `prompt`, and may have `sampling_params`. It gains `generated_text` and
    `finish_reason`, and `generated_reasoning` if the model sets its reasoning apart. With
    `logprobs` it gains `generated_token_ids`, `generated_logprobs` and `generated_top_logprobs`,
    and with `tools` it gains `generated_tool_calls`. With `n` it comes back that many times.
    A batch shares its passes over the weights, so make batches large.

    Args:
        source: As in `AutoModel.from_pretrained`.
        max_new_tokens: For rows whose `sampling_params` have no `max_tokens`.
        sampling_params: Defaults for the rows, with the names of `generate_batch` or of a batch
            file. The options that `generate_batch` gives to transformers are not among them.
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
        echoes = Sampling.parse(self._defaults).echo
        token_count(self._defaults, "max_tokens", may_be_zero=echoes)
        self._continues = should_continue_on_error
        self._model = open_for_batch(source, options, rows=256)  # Ray does not tell a batch's size.
        check_model(self._model)
        self._encoder = PromptEncoder(self._model)
        # A row of the defaults alone checks them against the model, and compiles their grammar.
        asked = Asked(self._encoder, self._defaults)
        self._usual_row = asked.rows(None, Prompt([0], is_chat=True), 1)[0]
        self._work = Generating(self._model, {})
        _warn_of_few_resources(self._model.device, chose_device="device" in options)

    def __call__(self, batch: Any) -> dict[str, Any]:
        """Continue each row of a dict of columns, a pandas frame or an Arrow table."""
        columns = batch.to_pydict() if hasattr(batch, "to_pydict") else dict(batch)
        prompts = _prompts(columns)
        settings = list(columns.get("sampling_params", [None] * len(prompts)))
        results: list[_Result] = []
        rows = []
        for index, prompt in enumerate(prompts):
            try:
                rows += self._rows(index, prompt, settings[index])
            except OptionError as error:
                results.append((index, self._message_or_raise(error)))
        results += self._run(rows)
        results.sort(key=lambda result: result[0])

        indexes = [index for index, _ in results]
        if len(indexes) > len(prompts):
            columns = {name: _take(column, indexes) for name, column in columns.items()}
        return columns | self._added_columns(rows, [result for _, result in results])

    def _rows(self, index: int, prompt: object, settings: object) -> list[Row]:
        own = _given(_as_written(settings))
        fields = self._defaults | own
        if own.keys() & set(answers.NAMES):  # The row's form of answer replaces the default one.
            fields.update({name: own.get(name) for name in answers.NAMES})
        asked = Asked(self._encoder, fields)
        encoded = self._encoder.encode(prompt, asked.variables)
        return asked.rows(index, encoded, asked.token_limit(fields, "max_tokens"))

    def _run(self, rows: list[Row]) -> list[_Result]:
        """The result of each row, in their order."""
        self._encoder.warn_past_context(rows)
        results: dict[Row, Completion | str] = {}
        with Runner(self._model, self._work, in_best_order(rows, self._work)) as runner:
            for row, result in itertools.chain.from_iterable(runner):
                if isinstance(result, TooLargeError):  # The machine's fault, and not the row's.
                    raise result
                if isinstance(result, Exception):
                    results[row] = self._message_or_raise(result)
                else:
                    results[row] = result
        return [(row.key, results[row]) for row in rows]

    def _added_columns(self, rows: list[Row], results: list[Completion | str]) -> dict[str, Any]:
        def column(cell_of: Callable[[Completion], object], for_error: object) -> Any:
            return _objects([for_error if isinstance(r, str) else cell_of(r) for r in results])

        # What the defaults ask for is in every batch, even in one that has only errors.
        options = [row.options for row in (self._usual_row, *rows)]
        added = {
            "generated_text": column(lambda each: each.text, ""),
            "finish_reason": column(lambda each: each.finish_reason, "error"),
        }
        separates = any(each.separate_reasoning for each in options) and self._encoder.markers
        if separates or self._work.decoder.parts_reasoning:
            added["generated_reasoning"] = column(lambda each: each.reasoning or "", "")
        if any(each.logprobs is not None for each in options):
            added["generated_token_ids"] = column(lambda each: each.token_ids, [])
            added["generated_logprobs"] = column(lambda each: each.logprobs or [], [])
            added["generated_top_logprobs"] = column(_alternatives, [])
        if any(each.calls for each in options):
            added["generated_tool_calls"] = column(_tool_calls, [])
        if self._continues:
            added["__inference_error__"] = _objects(
                [r if isinstance(r, str) else "" for r in results]
            )
        return added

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


def _alternatives(completion: Completion) -> list[list[dict[str, float]]]:
    """The `top_logprobs` as records, since Arrow has no dict with numbers for keys."""
    return [
        [{"token_id": token_id, "logprob": logprob} for token_id, logprob in top.items()]
        for top in completion.top_logprobs or []
    ]


def _tool_calls(completion: Completion) -> list[dict[str, Any]]:
    """The calls with their arguments as JSON, since a column has one type for all tools."""
    return [with_json_arguments(call) for call in completion.tool_calls or []]


def _objects(cells: list[object]) -> Any:
    """A column with one object in each cell, even if all of those are lists of one length."""
    return np.fromiter(cells, dtype=object, count=len(cells))


def _take(column: Any, indexes: list[int]) -> Any:
    """The cells at these positions, from an array, a pandas series or a list."""
    if hasattr(column, "iloc"):
        return column.iloc[indexes].reset_index(drop=True)
    if isinstance(column, np.ndarray):
        return column[indexes]
    return [column[index] for index in indexes]


def _as_written(cell: object) -> object:
    """A cell in Python values, without the nulls that Arrow adds for the keys of other rows."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, Mapping):
        return {key: _as_written(value) for key, value in cell.items() if value is not None}
    if isinstance(cell, list):
        return [_as_written(item) for item in cell]
    return cell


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
        if value is None:
            continue
        if name == "max_new_tokens":
            name = "max_tokens"
        given[name] = value.tolist() if hasattr(value, "tolist") else value
    unknown = given.keys() - _NAMES
    if unknown:
        raise OptionError(
            f"sampling_params has {min(unknown)!r}, which is not supported. Remove it."
        )
    return with_own_names(given)
