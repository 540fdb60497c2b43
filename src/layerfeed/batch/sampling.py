"""Sampling with each row's own settings and random numbers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from layerfeed.common.errors import OptionError

NAMES = ("do_sample", "temperature", "top_p", "top_k", "seed", "stop")


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy."""

    temperature: float
    top_p: float
    top_k: int
    seed: int
    stop: tuple[str, ...]

    @classmethod
    def parse(cls, given: Mapping[str, Any], defaults: Any = None) -> "Sampling":
        """`defaults` is a generation config. Without a seed, torch's global generator gives one."""
        given = {name: given[name] for name in NAMES if given.get(name) is not None}
        samples = given.get("do_sample", bool(given.keys() & {"temperature", "top_p", "top_k"}))
        if samples not in (True, False):
            raise OptionError(f"do_sample={samples!r} must be True or False.")
        fields: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
        fields |= {name: value for name in fields if (value := getattr(defaults, name, None))}
        fields |= given
        temperature = number(fields, "temperature", Real, lambda t: 0 <= t < 1e30, "0 or more")
        stop = fields.get("stop", ())
        stop = [stop] if isinstance(stop, str) else stop
        if not (isinstance(stop, list | tuple) and all(isinstance(s, str) and s for s in stop)):
            raise OptionError("stop must be a string or a list of strings, none of them empty.")
        if "seed" not in fields:
            fields["seed"] = int(torch.randint(1 << 62, ())) if samples and temperature else 0
        return cls(
            temperature=float(temperature) if samples else 0.0,
            top_p=float(number(fields, "top_p", Real, lambda p: 0 <= p <= 1, "from 0 to 1")),
            top_k=int(number(fields, "top_k", Integral, lambda k: k >= -1, "a whole number")),
            seed=int(number(fields, "seed", Integral, lambda _: True, "a whole number")),
            stop=tuple(stop),
        )


def number(
    fields: Mapping[str, Any], name: str, kind: Any, is_valid: Callable[[Any], bool], rule: str
) -> Any:
    value = fields[name]
    if isinstance(value, float) and kind is Integral and value.is_integer():
        value = int(value)  # As tables and spreadsheets write whole numbers.
    if isinstance(value, bool) or not isinstance(value, kind) or not is_valid(value):
        raise OptionError(f"{name} is {str(value)[:50]!r}, and must be {rule}.")
    return value


def token_count(fields: Mapping[str, Any], name: str) -> int:
    return int(number(fields, name, Integral, lambda n: n > 0, "a whole number above 0"))


class RowSampler:
    """A logits processor for greedy `generate`: it leaves each sampled row one token to choose."""

    def __init__(self, rows: list[Sampling]) -> None:
        self._rows = [
            (index, row, torch.Generator().manual_seed(row.seed % (1 << 64)))
            for index, row in enumerate(rows)
            if row.temperature
        ]

    def __call__(self, ids: Any, scores: torch.Tensor) -> torch.Tensor:
        for index, row, generator in self._rows:
            logits: Any = scores[index : index + 1].cpu().double()
            logits = (logits - logits.max()) / row.temperature
            if row.top_k > 0:
                logits = TopKLogitsWarper(row.top_k)(ids, logits)
            if row.top_p < 1:
                logits = TopPLogitsWarper(row.top_p)(ids, logits)
            token = int(torch.multinomial(logits.softmax(-1), 1, generator=generator))
            scores[index] = -math.inf
            scores[index, token] = 0
        return scores
