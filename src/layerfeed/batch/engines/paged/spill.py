"""Keeping the hidden states of waiting calls in pinned host memory, between two blocks.

The calls take each block in turn. While one computes, the states of the next are on their way to
the device, and those of the last are on their way out.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GradientCheckpointingLayer, PreTrainedModel

from layerfeed.batch.engines.paged.pinned import PinnedTensors, as_bytes
from layerfeed.common.nested import leaves
from layerfeed.models.chunks.shared_pass import SharedPass
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.pipeline.devices.interface import Device, Event


@dataclass(eq=False)
class _States:
    """The inputs of blocks that one call still holds. The model keeps the first to the end."""

    stops: int = 0  # How often the call has stopped between blocks.
    seen: list[weakref.ref[Tensor]] = field(default_factory=list)
    away: list[Tensor] = field(default_factory=list)
    home: PinnedTensors | None = None
    copied: Event = None
    is_freed: bool = False


def blocks_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    modules = model.get_decoder().modules()
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


class Spiller:
    """Spills the calls of one pass. The model's hooks are in place until it is closed."""

    def __init__(
        self, model: StreamedModel, device: Device, shared: SharedPass[Any], count: int
    ) -> None:
        self._device = device
        self._pass = shared
        self._calls = [_States() for _ in range(count)]
        self._leaving: _States | None = None
        self._numbers: dict[int, int] = {}  # Of the calls, by thread. Other threads are users'.
        blocks = blocks_of(model)
        self._hooks = [block.register_forward_pre_hook(self._before_block) for block in blocks]
        self._hooks.append(blocks[-1].register_forward_hook(self._after_last_block))

    @contextlib.contextmanager
    def call(self, number: int) -> Iterator[None]:
        """Around a call's way through the blocks."""
        self._wait_for_turn(number)
        self._numbers[threading.get_ident()] = number
        try:
            yield
        finally:
            del self._numbers[threading.get_ident()]
            self._calls[number].stops += 1

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._device.drain()
        for states in self._calls:
            if states.home:
                states.home.close()
        self._calls.clear()

    def _before_block(self, _: object, inputs: tuple[Any, ...]) -> None:
        self._stop(inputs[:1])

    def _after_last_block(self, _: object, __: object, output: Any) -> None:
        self._stop(output)

    def _stop(self, hidden: Any) -> None:
        """Let each other call go through one block."""
        number = self._numbers.get(threading.get_ident())
        if number is None:
            return
        states = self._calls[number]
        states.seen += [weakref.ref(tensor) for tensor in leaves(hidden, Tensor)[:1]]
        self._send_out(states)
        states.stops += 1
        self._wait_for_turn(number)

        self._fetch(states)
        if states.away:
            self._device.compute_waits_for(states.copied)
        states.away = []
        if self._leaving is states:
            self._leaving = None
        following = self._calls[(number + 1) % len(self._calls)]
        self._fetch(following)

    def _wait_for_turn(self, number: int) -> None:
        stops = self._calls[number].stops
        for other in (*range(number - 1, -1, -1), *range(len(self._calls) - 1, number, -1)):
            needed = stops + (other < number)
            if self._calls[other].stops < needed:
                self._wait_for_stops(other, needed)

    def _wait_for_stops(self, other: int, count: int) -> None:
        states = self._calls[other]
        self._pass.wait_for(other, lambda: states.stops >= count)

    def _send_out(self, states: _States) -> None:
        """Start to copy a call's states out, and free those whose copy started a block ago."""
        if self._leaving:
            self._device.compute_waits_for(self._leaving.copied)
            for tensor in self._leaving.away:
                tensor.data = tensor.new_empty(0)
            self._leaving.is_freed = True
            self._leaving = None
        alive = {
            id(tensor): tensor for tensor in (ref() for ref in states.seen) if tensor is not None
        }
        states.seen = [weakref.ref(tensor) for tensor in alive.values()]
        states.away = [tensor for tensor in alive.values() if tensor.is_contiguous()]
        if not states.away:
            return
        if states.copied:  # The host then runs at most one block ahead of the device.
            self._device.host_waits_for(states.copied)
        like = [tensor[None] for tensor in states.away]
        if not (states.home and states.home.reshape(like, 1)):
            if states.home:
                states.home.close()
            states.home = PinnedTensors(like, 1, self._device)
        states.copied = self._copy(states.home.tensors, states.away)
        self._leaving = states

    def _fetch(self, states: _States) -> None:
        """Start to copy a call's states back, if they have left."""
        if states.is_freed and states.home:
            for tensor, saved in zip(states.away, states.home.tensors, strict=True):
                tensor.data = tensor.new_empty(saved.shape[1:])
            states.copied = self._copy(states.away, states.home.tensors)
            states.is_freed = False

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> Event:
        self._device.copy_waits_for(self._device.mark_compute())
        pairs = zip(targets, sources, strict=True)
        return self._device.copy([(as_bytes(target), as_bytes(source)) for target, source in pairs])
