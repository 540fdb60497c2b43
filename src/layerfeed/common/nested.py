"""Finding and replacing values inside nested tuples, lists and dicts."""

from collections.abc import Callable, Iterable
from typing import Any


def map_leaves(value: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    """Rebuild nested tuples, lists and dicts, with each instance of `kind` converted."""
    if isinstance(value, kind):
        return convert(value)
    if type(value) in (tuple, list):
        return type(value)([map_leaves(item, kind, convert) for item in value])
    if type(value) is dict:
        return {key: map_leaves(item, kind, convert) for key, item in value.items()}
    return value


def leaves(value: Any, kind: Any) -> list[Any]:
    """The instances of `kind` inside nested tuples, lists and dicts, in order."""
    found: list[Any] = []
    _collect((value,), kind, found)
    return found


def _collect(values: Iterable[Any], kind: Any, found: list[Any]) -> None:
    for value in values:
        holder = type(value)
        if holder is tuple or holder is list:
            if value:
                _collect(value, kind, found)
        elif holder is dict:
            if value:
                _collect(value.values(), kind, found)
        elif isinstance(value, kind):
            found.append(value)
