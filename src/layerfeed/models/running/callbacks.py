"""The user's code that `generate` calls between passes. It runs without the turn.

A streamer that writes to a slow client would otherwise hold up every concurrent call.
"""

from typing import Any

from transformers import (
    LogitsProcessorList,
    PrefixConstrainedLogitsProcessor,
    StoppingCriteriaList,
)

from layerfeed.models import compat
from layerfeed.pipeline.scheduler import Scheduler


class _Streamer:
    def __init__(self, streamer: Any, scheduler: Scheduler) -> None:
        self._streamer = streamer
        self._scheduler = scheduler

    def put(self, *args: Any, **kwargs: Any) -> Any:
        with self._scheduler.callback():
            return self._streamer.put(*args, **kwargs)

    def end(self) -> Any:
        with self._scheduler.callback():
            return self._streamer.end()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)


class _Processors(LogitsProcessorList):
    scheduler: Scheduler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.scheduler.callback():
            return super().__call__(*args, **kwargs)


class _Criteria(StoppingCriteriaList):
    scheduler: Scheduler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.scheduler.callback():
            return super().__call__(*args, **kwargs)


def with_streamer_as_callback(options: dict[str, Any], scheduler: Scheduler) -> dict[str, Any]:
    """Wrap the streamer among the arguments of `generate`."""
    if options.get("streamer") is None:
        return options
    return options | {"streamer": _Streamer(options["streamer"], scheduler)}


def with_rules_as_callbacks(options: dict[str, Any], scheduler: Scheduler) -> dict[str, Any]:
    """Wrap a decoding loop's logits processors and stopping criteria, if some are the user's."""
    options = dict(options)
    for name, kind in (("logits_processor", _Processors), ("stopping_criteria", _Criteria)):
        if any(map(_runs_user_code, options.get(name) or ())):
            rules = kind(options[name])
            rules.scheduler = scheduler
            options[name] = rules
    return options


def _runs_user_code(rule: object) -> bool:
    is_foreign = not compat.is_native(type(rule))
    return is_foreign or isinstance(rule, PrefixConstrainedLogitsProcessor)
