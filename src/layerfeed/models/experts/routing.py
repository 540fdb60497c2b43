"""Mixtures of experts behind transformers' `ExpertsInterface`, and Llama 4's, read by routing."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from layerfeed.models import compat
from layerfeed.models.autograd.expert_gradients import ExpertGradients
from layerfeed.models.autograd.recompute import running_block
from layerfeed.models.compat import ExpertsLayout, Method
from layerfeed.models.experts.lookahead import Guess, Lookahead
from layerfeed.models.experts.masked import MaskedStates
from layerfeed.models.experts.summing import Routing, sum_experts
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.queues.experts import ExpertQueue
from layerfeed.pipeline.scheduler import Scheduler
from layerfeed.pipeline.units import Unit
from layerfeed.weights.autograd import is_tracked
from layerfeed.weights.copying import UnlessCopied
from layerfeed.weights.experts import ExpertLayer

# When one layer's tokens pick this share of its experts, the next layer is read ahead whole.
_NEARLY_ALL = 0.85
# An expert's output is held until it is its turn to be added, so many picks go in order.
_MOST_PICKS_OUT_OF_ORDER = 1024


def route_experts(
    model: torch.nn.Module,
    layers: Sequence[ExpertLayer],
    units: dict[ExpertLayer, list[Unit]],
    pipeline: Pipeline,
    *,
    exact: bool,
) -> None:
    """Replace the `forward` of each layer. Those without `units` stream whole, or are resident."""
    routed = list(units)
    lookahead = Lookahead(model, units, pipeline)
    preceding = None
    for layer in layers:
        module = layer.module
        if layer in units:
            position = routed.index(layer)
            is_masked = compat.takes_masked_states(module)
            forward = _RoutedForward(
                module,
                eager=compat.eager_experts(module),
                layout=None if exact and not is_masked else compat.experts_layout(module),
                is_masked=is_masked,
                exact=exact,
                pipeline=pipeline,
                lookahead=lookahead,
                position=position,
                units=units[layer],
                following=units[routed[(position + 1) % len(routed)]],
                is_last=layer is routed[-1],
                preceding=preceding,
            )
            preceding = forward
            vars(module)["forward"] = UnlessCopied(forward, forward.eager)
        elif exact:
            vars(module)["forward"] = compat.eager_experts(module)
        elif pipeline.allocation.device:
            _avoid_copies_in_batches(module, pipeline.scheduler)


def _avoid_copies_in_batches(module: torch.nn.Module, scheduler: Scheduler) -> None:
    """Keep micro-batches to the kernel that copies no expert.

    On a GPU transformers may copy the experts of each token, for speed. For a wide micro-batch
    that takes gigabytes.
    """
    without_copies = compat.experts_without_copies(module)
    if without_copies is None:
        return
    usual = partial(type(module).forward, module)

    def forward(*args: Any, **kwargs: Any) -> Any:
        request = scheduler.running()
        kernel = without_copies if request and request.is_micro_batch else usual
        return kernel(*args, **kwargs)

    vars(module)["forward"] = UnlessCopied(forward, usual)


class _Wishes(NamedTuple):
    """What one request brings to a layer."""

    picks: Collection[int]
    guesses: Sequence[Guess] = ()


@dataclass(eq=False)
class _RoutedForward:
    """Reads the experts that all requests in the pass have picked, and then runs the layer.

    Without a `layout` the layer's own eager code runs, which touches one expert at a time too. If
    it `is_masked`, it is not given the picks, and they are found from the zeros in its input.
    """

    module: torch.nn.Module
    eager: Method
    layout: ExpertsLayout | None
    is_masked: bool
    exact: bool
    pipeline: Pipeline
    lookahead: Lookahead
    position: int
    units: list[Unit]
    following: list[Unit]
    is_last: bool
    preceding: "_RoutedForward | None"
    was_crowded: bool = False
    last_picked: list[Unit] = field(default_factory=list)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running_block() or is_tracked(*args):
            is_usual = len(args) == 1 if self.is_masked else Routing.of(args, kwargs)
            if is_usual:
                return self._gradients.run(*args)
        return self._forward(*args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        scheduler = self.pipeline.scheduler
        with self.pipeline.lifecycle.turn():
            if self.is_masked:
                output = self._run_masked(*args, **kwargs)
            elif routing := Routing.of(args, kwargs):
                output = self._run(routing)
            else:
                wishes = _Wishes(compat.picked_experts(args, kwargs))
                scheduler.rendezvous(self, wishes, self._expect)
                output = self.eager(*args, **kwargs)
            self._release()
            return output

    def _release(self) -> None:
        if not self.pipeline.scheduler.others_may_need(self._queue.lent):
            self._queue.release()

    @cached_property
    def _gradients(self) -> ExpertGradients:
        count, reading = len(self.units), self._reading_again
        return ExpertGradients(self.module, count, self.layout, self.eager, self._forward, reading)

    @contextlib.contextmanager
    def _reading_again(self, numbers: Collection[int]) -> Iterator[None]:
        """Have experts read for the backward pass, in which the layer before is the next."""

        def expect(wishes: list[_Wishes]) -> list[None]:
            self._queue.expect(self._picked_by(wishes), (self.preceding or self).last_picked)
            return [None] * len(wishes)

        with self.pipeline.lifecycle.turn():
            self.pipeline.scheduler.rendezvous(self._gradients, _Wishes(numbers), expect)
            yield
            self._release()

    @property
    def _queue(self) -> ExpertQueue:
        queue = self.pipeline.lender.experts
        assert queue
        return queue

    def _run(self, routing: Routing) -> Any:
        counts, is_alone = self._announce(routing.picks)
        if self.layout is None or min(counts, default=0) < 0:
            return self.eager(*routing)
        # Requests that share a layer must all take its experts in one order, or read them twice.
        any_order = is_alone and routing.picks.numel() <= _MOST_PICKS_OUT_OF_ORDER
        choose = self._soonest if any_order else min
        return sum_experts(self.module, self.layout, routing, counts, choose)

    def _run_masked(self, hidden_states: torch.Tensor) -> torch.Tensor:
        assert self.layout
        states = MaskedStates(hidden_states, len(self.units))
        counts, is_alone = self._announce(states.picks(self.units[0].picks))
        choose = self._soonest if is_alone else min
        return states.run(self.module, self.layout, counts, choose, exact=self.exact)

    def _announce(self, picks: torch.Tensor) -> tuple[Counter[int], bool]:
        """Have the picks read. Gives each expert's count, and whether this request is alone."""
        numbers, guesses = self.lookahead.fetch_picks(self.position, picks)
        # A number past the last expert's stands for none.
        counts = Counter(number for number in numbers if number < len(self.units))
        is_alone = self.pipeline.scheduler.rendezvous(self, _Wishes(counts, guesses), self._expect)
        return counts, is_alone

    def _soonest(self, numbers: Collection[int]) -> int:
        number_of = {self.units[number]: number for number in numbers}
        return number_of[self._queue.soonest(number_of)]

    def _expect(self, wishes: list[_Wishes]) -> list[bool]:
        """Start the reads, and tell each request whether it is the only one."""
        picked = self.last_picked = self._picked_by(wishes)
        is_crowded = len(picked) >= _NEARLY_ALL * len(self.units)
        # A prompt's crowded pass is followed by sparse ones, and a large batch's is not.
        stays_crowded = is_crowded and (self.was_crowded or not self.is_last)
        self.was_crowded = is_crowded
        guesses = [guess for each in wishes for guess in each.guesses]
        guessed = self.lookahead.advance(self.position, picked, [] if stays_crowded else guesses)
        likely = self._whole_next_layer(guesses) if stays_crowded else []
        if self.is_last and not self.pipeline.tapes.current.is_blank:
            likely = picked  # The backward pass begins with them.
        self._queue.expect(picked, likely, guessed)
        return [len(wishes) == 1] * len(wishes)

    def _picked_by(self, wishes: list[_Wishes]) -> list[Unit]:
        numbers = sorted({number for each in wishes for number in each.picks})
        return [self.units[number] for number in numbers if 0 <= number < len(self.units)]

    def _whole_next_layer(self, guesses: list[Guess]) -> list[Unit]:
        """Those that no token is guessed to pick come last, so that they are seldom begun."""
        numbers = {guess.number for guess in guesses if guess.kind.distance == 1}
        guessed = {self.following[number] for number in numbers}
        return sorted(self.following, key=lambda unit: unit not in guessed)
