"""When tensors and config disagree, find the config value that would make them agree."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from layerfeed.common.errors import CheckpointError
from layerfeed.models import compat

Shape = tuple[int, ...]
Mismatch = tuple[str, Sequence[int], Sequence[int]]
_MOST_TRIALS = 24


class _Candidate(NamedTuple):
    """A new value for a field of the config, or of its `part`. The likelier ones sort first."""

    is_in_a_sum: bool
    part: str
    field: str
    value: int


def explain_mismatch(model: PreTrainedModel, mismatches: list[Mismatch]) -> CheckpointError:
    """The error for tensors of the wrong shape. Each is given as (name, stored, expected)."""
    name, stored, expected = mismatches[0]
    others = f" So do {len(mismatches) - 1} more tensors." if len(mismatches) > 1 else ""
    cure = "Check that config.json belongs to these weights."
    fix = _find_fix(model, mismatches)
    if fix:
        cure = f"Pass {fix} to from_pretrained, or correct config.json: with it, all shapes agree."
    return CheckpointError(
        f"{name} differs from the config: the checkpoint has the shape {list(stored)}, and the "
        f"config gives {list(expected)}.{others} {cure}"
    )


def _shapes(model: torch.nn.Module) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def _find_fix(model: PreTrainedModel, mismatches: list[Mismatch]) -> str | None:
    """The argument with which all shapes would agree. It is found by building the model again."""
    now = _shapes(model)
    stored = {name: tuple(shape) for name, shape, _ in mismatches}
    changes = {
        (want, have)
        for _, haves, wants in mismatches
        for have, want in zip(haves, wants, strict=False)
        if have != want and want
    }
    # A tensor that is tied to a misshapen one changes with it, without being reported.
    same_change = {now[name]: shape for name, shape in stored.items() if name in now}
    tied = compat.tied_weights(model).keys()
    goal = {name: same_change.get(now[name], now[name]) for name in tied & now.keys()}
    goal = now | goal | stored
    trials = sorted(set(_candidates(model.config, changes)))
    for _, part, field, value in trials[:_MOST_TRIALS]:
        config = copy.deepcopy(model.config)
        try:
            setattr(getattr(config, part) if part else config, field, value)
            with torch.device("meta"):
                shapes = _shapes(type(model)(config))
        except Exception:  # The value is not even consistent with the rest.
            continue
        if shapes == goal:
            return f"{part}={{{field!r}: {value}}}" if part else f"{field}={value}"
    return None


def _candidates(config: PreTrainedConfig, changes: set[tuple[int, int]]) -> Iterator[_Candidate]:
    """Fields of which a misshapen dimension may be a multiple, or else a sum."""
    for part in ("", *config.sub_configs):
        owner = getattr(config, part, None) if part else config
        if owner is None:
            continue
        for field, value in owner.to_dict().items():
            if type(value) is not int or value <= 0 or field.endswith(("_id", "layers", "_layer")):
                continue
            for want, have in changes:
                if want % value == 0 and value * have % want == 0:
                    yield _Candidate(False, part, field, value * have // want)
                elif value < want and value + have > want:
                    yield _Candidate(True, part, field, value + have - want)
