"""Sampling with each row's own settings and random numbers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Self

import torch
from transformers import GenerationConfig

from layerfeed.batch.decoding.constraint import Grammar
from layerfeed.batch.tools.reader import CallReader
from layerfeed.common.errors import OptionError

NAMES = (
    *("do_sample", "temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("stop", "skip_special_tokens", "separate_reasoning", "logprobs", "echo"),
)
# These values leave the model's distribution as it is. Giving any of the names turns sampling on.
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
_UNSET = {"presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}, "stop": ()}
_MOST_BIAS = 100


@dataclass(frozen=True)
class Sampling:
    """How one row chooses its tokens, ends and is decoded. A temperature of 0 is greedy."""

    temperature: float
    top_p: float
    top_k: int
    seed: int
    stop: tuple[str, ...]
    skip_special_tokens: bool = True
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None  # None takes the generation config's.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # The number of alternatives. None asks for no scores at all.
    echo: bool = False
    grammar: Grammar | None = None
    separate_reasoning: bool = False  # Whether markers that are ordinary text part it too.
    calls: CallReader | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any], defaults: GenerationConfig | None = None) -> Self:
        """Check a user's options, and fill in the rest. Names outside `NAMES` are passed over.

        Without a seed, torch's global generator gives one.
        """
        given = {name: options[name] for name in NAMES if options.get(name) is not None}
        samples = _flag(given, "do_sample", default=any(name in given for name in _NEUTRAL))
        checkpoints = {name: getattr(defaults, name, None) for name in _NEUTRAL}
        fields = _NEUTRAL | _UNSET | {name: value for name, value in checkpoints.items() if value}
        fields.update(given)

        temperature = _number(fields, "temperature", Real, lambda t: 0 <= t < 1e30, "0 or more")
        if not samples:
            temperature = 0
        if "seed" not in fields:
            fields["seed"] = int(torch.randint(1 << 62, ())) if temperature else 0
        return cls(
            temperature=float(temperature),
            top_p=_between(fields, "top_p", 0, 1),
            top_k=int(_number(fields, "top_k", Integral, lambda k: k >= -1, "a whole number")),
            seed=int(_number(fields, "seed", Integral, lambda _: True, "a whole number")),
            stop=_stop_strings(fields["stop"]),
            skip_special_tokens=_flag(fields, "skip_special_tokens", default=True),
            min_p=_between(fields, "min_p", 0, 1),
            presence_penalty=_between(fields, "presence_penalty", -2, 2),
            frequency_penalty=_between(fields, "frequency_penalty", -2, 2),
            repetition_penalty=_repetition_penalty(fields),
            logit_bias=_logit_bias(fields["logit_bias"]),
            logprobs=_alternatives(fields),
            echo=_flag(fields, "echo", default=False),
            separate_reasoning=_flag(fields, "separate_reasoning", default=False),
        )


def token_count(fields: Mapping[str, Any], name: str, *, may_be_zero: bool = False) -> int:
    """The field of this name, checked as a number of tokens."""
    if may_be_zero:
        return int(_number(fields, name, Integral, lambda n: n >= 0, "a whole number, 0 or more"))
    return int(_number(fields, name, Integral, lambda n: n > 0, "a whole number above 0"))


def _flag(fields: Mapping[str, Any], name: str, *, default: bool) -> bool:
    value = fields.get(name, default)
    if value not in (True, False):
        raise OptionError(f"{name}={value!r} must be True or False.")
    return bool(value)


def _number(
    fields: Mapping[str, Any], name: str, kind: type, is_valid: Callable[[Any], bool], rule: str
) -> Any:
    """The field of this name, if it is a valid number of this kind. The error states `rule`."""
    value = fields[name]
    if isinstance(value, float) and kind is Integral and value.is_integer():
        value = int(value)  # As tables and spreadsheets write whole numbers.
    if isinstance(value, bool) or not isinstance(value, kind) or not is_valid(value):
        raise OptionError(f"{name} is {str(value)[:50]!r}, and must be {rule}.")
    return value


def _between(fields: Mapping[str, Any], name: str, least: int, most: int) -> float:
    rule = f"from {least} to {most}"
    return float(_number(fields, name, Real, lambda value: least <= value <= most, rule))


def _repetition_penalty(fields: Mapping[str, Any]) -> float | None:
    if "repetition_penalty" not in fields:
        return None
    return float(_number(fields, "repetition_penalty", Real, lambda p: 0 < p < 1e30, "above 0"))


def _alternatives(fields: Mapping[str, Any]) -> int | None:
    if "logprobs" not in fields:
        return None
    rule = "the number of alternatives for each token, 0 or more"
    return int(_number(fields, "logprobs", Integral, lambda n: n >= 0, rule))


def _logit_bias(given: object) -> dict[int, float]:
    """The biases by token id. JSON has only strings for keys."""
    rule = "logit_bias must be a dict from token ids to numbers"
    if not isinstance(given, Mapping):
        raise OptionError(f"{rule}.")
    biases = {}
    for key, bias in given.items():
        digits = str(key) if isinstance(key, str | Integral) else ""
        if not (digits.isdecimal() and len(digits) < 20):
            raise OptionError(f"{rule}. Replace {str(key)[:50]!r} with its id.")
        name = f"logit_bias[{digits}]"
        biases[int(digits)] = _between({name: bias}, name, -_MOST_BIAS, _MOST_BIAS)
    return biases


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if isinstance(strings, list | tuple) and all(isinstance(s, str) and s for s in strings):
        return tuple(strings)
    raise OptionError("stop must be a string or a list of strings, none of them empty.")
