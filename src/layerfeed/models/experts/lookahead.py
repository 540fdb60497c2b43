"""Guessing which experts later layers will pick, by giving their routers an earlier input.

Each layer changes the hidden states only a little, so a router mostly picks the same for both.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerfeed.models.experts.layers import Router, find_router
from layerfeed.models.experts.router_copy import RouterCall, RouterCopy, fill_copies
from layerfeed.pipeline.guessing import LEAST_HIT_RATES, NO_ROUTER, Kind
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.units import Unit
from layerfeed.weights.compat import is_out_of_memory
from layerfeed.weights.experts import ExpertLayer
from layerfeed.weights.specs import tensor_slots

log = logging.getLogger("layerfeed")
_MOST_PICKS = 2048  # More than these leave few experts unpicked, and take long to guess.


class Guess(NamedTuple):
    kind: Kind
    number: int


class Lookahead:
    """Guesses for all routed layers, which it knows by their position. It needs the turn."""

    def __init__(
        self, model: torch.nn.Module, units: dict[ExpertLayer, list[Unit]], pipeline: Pipeline
    ) -> None:
        self._pipeline = pipeline
        self._guessing = pipeline.guessing
        self._units = list(units.values())
        self._copies: dict[int, RouterCopy] = {}
        self._distances: dict[int, list[int]] = {}
        self._latest = threading.local()  # Other requests may run between a router and its layer.
        self._unjudged: defaultdict[int, list[tuple[Kind, Unit]]] = defaultdict(list)
        self._last_layer: tuple[int, float] | None = None
        if self._guessing.is_possible:
            self._watch([find_router(model, layer) for layer in units])

    def fetch_picks(self, position: int, picks: Tensor) -> tuple[list[int], list[Guess]]:
        """Bring a layer's picks to the host, and in the same copy the guesses for later layers."""
        later = self._run_later_routers(position, picks)
        own, *guessed = torch.stack([picks, *later.values()]).flatten(1).tolist()
        width = picks.shape[1]
        guesses = {
            Guess(Kind(distance, place % width), number)
            for distance, numbers in zip(later, guessed, strict=True)
            for place, number in enumerate(numbers)
            if 0 <= number < len(self._units[position + distance])
        }
        return own, list(guesses)

    def advance(self, position: int, picked: Sequence[Unit], guesses: list[Guess]) -> list[Unit]:
        """Learn from a layer's picks. Return the guesses worth a read, the most pressing first."""
        queue = self._pipeline.lender.experts
        if not (queue and self._guessing.is_possible):
            return []
        self._measure(position, queue.reads.slowest_pick())
        self._judge(position, set(picked))
        kinds: dict[Unit, Kind] = {}
        for kind, number in sorted(guesses):
            unit = self._units[position + kind.distance][number]
            kinds.setdefault(unit, kind)
        worthwhile = []
        for unit, kind in kinds.items():
            is_cached = queue.keeps(unit)
            if not is_cached:
                self._unjudged[position + kind.distance].append((kind, unit))
            if is_cached or self._guessing.trusts(kind):  # A cached one is to stay there.
                worthwhile.append(unit)
        return worthwhile

    def _watch(self, routers: list[Router | None]) -> None:
        """Copy the routers, and have the real ones note their arguments."""
        found = {position: router for position, router in enumerate(routers) if router}
        try:
            self._copies = {position: RouterCopy(router) for position, router in found.items()}
        except (TypeError, RuntimeError) as error:
            log.info("The routers cannot be copied: %s", error)
        for position, copy in self._copies.items():
            later = {
                distance: self._copies.get(position + distance) for distance in LEAST_HIT_RATES
            }
            alike = [key for key, other in later.items() if other and other.build == copy.build]
            self._distances[position] = alike
            hook = self._hook_for(position, found[position].block)
            found[position].module.register_forward_pre_hook(hook, with_kwargs=True)
        self._pipeline.on_close.callback(_empty, list(self._copies.values()))
        self._check_some_are_left()

    def _hook_for(self, position: int, block: torch.nn.Module) -> Callable[..., None]:
        """A plain function, which a deep copy of the router shares. PEFT makes such copies."""

        def note_call(_: object, args: Any, kwargs: Any) -> None:
            if self._guessing.runs_routers:
                names = {id(tensor): name for _, name, tensor in tensor_slots(block)}
                self._latest.call = position, RouterCall(args, kwargs, names)

        return note_call

    def _run_later_routers(self, position: int, picks: Tensor) -> dict[int, Tensor]:
        """Their picks, by how many layers ahead they are."""
        noted_at, call = vars(self._latest).pop("call", (None, None))
        if call is None or noted_at != position or not 0 < picks.numel() <= _MOST_PICKS:
            return {}
        if not self._guessing.has_begun:
            fill_copies(list(self._copies.values()), self._pipeline.reader, picks.device)
            self._guessing.has_begun = True
        found = {}
        for distance in list(self._distances[position]):
            try:
                with torch.no_grad():
                    found[distance] = self._copies[position + distance].picks(call, like=picks)
            except Exception as error:  # It is the model's code, in a use that it was not made for.
                if is_out_of_memory(error):
                    raise
                log.info("A router cannot be run early: %r", error)
                self._distances[position].remove(distance)
                self._check_some_are_left()
        return found

    def _check_some_are_left(self) -> None:
        if not any(self._distances.values()):
            self._guessing.give_up(NO_ROUTER)

    def _measure(self, position: int, reading_seconds: float) -> None:
        """Time the layer before this one. The time between two passes may be the user's."""
        now = time.perf_counter()
        if self._last_layer and self._last_layer[0] < position:
            self._guessing.count_layer(now - self._last_layer[1], reading_seconds)
        else:
            self._unjudged.clear()
            self._guessing.end_pass()
        self._last_layer = position, now

    def _judge(self, position: int, picked: set[Unit]) -> None:
        """Those for a layer that the pass has skipped were wrong too."""
        for reached in [each for each in self._unjudged if each <= position]:
            for kind, unit in self._unjudged.pop(reached):
                self._guessing.judge(kind, is_right=unit in picked)


def _empty(copies: list[RouterCopy]) -> None:
    for copy in copies:
        copy.empty()
