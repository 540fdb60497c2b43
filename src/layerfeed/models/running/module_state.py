"""What some models note on their modules during a call, kept apart for concurrent calls.

Examples are recurrent states, the position offsets of images, and dynamic rotary tables.
"""

import weakref
from itertools import chain
from operator import is_
from typing import Any

import torch
from transformers import Cache

from layerfeed.pipeline.scheduler import Request
from layerfeed.weights.compat import buffers_of

_ABSENT = object()
_Key = tuple[int, str]


def _belongs_to_a_call(value: object) -> bool:
    """Flags and functions do not: they say what was done to the model, such as rescaling it."""
    return not (isinstance(value, bool) or callable(value))


class ModuleState:
    """Swaps those attributes between requests. It finds them by comparing before and after."""

    def __init__(self, model: torch.nn.Module) -> None:
        own = [m for m in model.modules() if not type(m).__module__.startswith("torch.nn.")]
        self._tables: list[dict[str, Any]] = [vars(module) for module in own]
        self._tables += filter(None, map(buffers_of, own))
        self._copies = [dict(table) for table in self._tables]
        self._values = self._all_values()
        self._initial: dict[_Key, Any] = {}
        self._owner: dict[_Key, Any] | None = None
        self._last_owner: dict[_Key, Any] | None = None
        self._of_cache: weakref.WeakKeyDictionary[Cache, dict[_Key, Any]]
        self._of_cache = weakref.WeakKeyDictionary()

    def switch_to(self, request: Request, *, alone: bool) -> None:
        """Put a request's attributes in place. One that starts alone finds the last one's."""
        if request.module_state is not None and request.module_state is self._owner:
            return
        self.save()
        if request.module_state is not None or not alone:
            self._restore(request.module_state or {})
        if request.module_state is None:
            request.module_state = {}
        self._owner = request.module_state

    def save(self) -> None:
        """Note what has changed as belonging to the request that ran."""
        changes = self._changes()
        if self._owner is None:  # The user made them.
            self._initial |= {key: self._get(key) for key in changes.keys() & self._initial.keys()}
            return
        self._initial = changes | self._initial
        self._owner.update({key: self._get(key) for key in self._initial})
        self._owner, self._last_owner = None, self._owner

    def continue_from(self, cache: object) -> None:
        """Restore what the last call with this cache left, since both are one sequence."""
        saved = self._of_cache.get(cache) if isinstance(cache, Cache) else None
        if saved and saved is not self._last_owner:
            self._restore(saved)

    def remember_with(self, cache: object) -> None:
        if isinstance(cache, Cache) and self._owner is not None:
            self._of_cache[cache] = self._owner

    def _changes(self) -> dict[_Key, Any]:
        """The former values of what has changed since it was last asked."""
        values = self._all_values()
        former = {}
        if len(values) == len(self._values) and all(map(is_, values, self._values)):
            return {}
        for number, (table, copy) in enumerate(zip(self._tables, self._copies, strict=True)):
            if len(table) == len(copy) and all(map(is_, table.values(), copy.values())):
                continue
            for name in table.keys() | copy.keys():
                old, new = copy.get(name, _ABSENT), table.get(name, _ABSENT)
                if old is not new and _belongs_to_a_call(old) and _belongs_to_a_call(new):
                    former[number, name] = old
            self._copies[number] = dict(table)
        self._values = values
        return former

    def _restore(self, state: dict[_Key, Any]) -> None:
        for (number, name), value in (self._initial | state).items():
            for table in (self._tables[number], self._copies[number]):
                if value is _ABSENT:
                    table.pop(name, None)
                else:
                    table[name] = value
        if self._initial:
            self._values = self._all_values()
            self._last_owner = None

    def _get(self, key: _Key) -> Any:
        return self._tables[key[0]].get(key[1], _ABSENT)

    def _all_values(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))
