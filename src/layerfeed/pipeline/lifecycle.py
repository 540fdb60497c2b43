"""The life of a request and of a pass: how each begins, ends, and recovers from an error."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Protocol

import torch

from layerfeed.common.errors import LayerfeedError
from layerfeed.pipeline.backward import Tapes
from layerfeed.pipeline.buffers import WorkBuffers
from layerfeed.pipeline.devices.interface import Device, Event, as_current
from layerfeed.pipeline.forecast import Forecast, LoadOrder
from layerfeed.pipeline.lender import Lender
from layerfeed.pipeline.metrics import Metrics
from layerfeed.pipeline.residency import Residency
from layerfeed.pipeline.scheduler import Request, Scheduler
from layerfeed.storage.loop import StoreLoop


class RequestState(Protocol):
    """What the model itself keeps for the request that is running."""

    def switch_to(self, request: Request, *, alone: bool) -> None: ...

    def save(self) -> None: ...


class Lifecycle:
    """Wraps each use of the model in a `turn`, and each trip through the weights in `one_pass`.

    An exception, Ctrl-C above all, can land between any two lines of bookkeeping. The queues are
    then reset before the next request uses them.
    """

    def __init__(
        self,
        loop: StoreLoop,
        scheduler: Scheduler,
        lender: Lender,
        forecast: Forecast,
        tapes: Tapes,
        residency: Residency,
        buffers: WorkBuffers,
        metrics: Metrics,
        device: Device | None,
    ) -> None:
        self._loop = loop
        self._scheduler = scheduler
        self._lender = lender
        self._forecast = forecast
        self._tapes = tapes
        self._residency = residency
        self._buffers = buffers
        self._metrics = metrics
        self._device = device
        self._request_state: weakref.ref[RequestState] | None = None
        # What each request of this pass, and of the last, ran, and whether that is the whole model.
        self._entries: dict[object, bool] = {}
        self._last_entries: dict[object, bool] = {}
        self._last_turn: Event = None
        self._needs_reset = False
        scheduler.set_hooks(self)

    def swap_between_turns(self, state: RequestState) -> None:
        """Give each request its own `state`. It is held weakly, since it holds the model."""
        self._request_state = weakref.ref(state)

    @contextlib.contextmanager
    def turn(self) -> Iterator[Request]:
        """Wait until this thread may use the pipeline. Turns can be nested."""
        self.check_usable()  # Before any lock, which a fork may have copied while it was held.
        scheduler = self._scheduler
        if request := scheduler.running():
            yield request
            return
        if request := scheduler.mine():  # It had stepped away, between two of its passes.
            scheduler.arrive(request)
            yield request
            scheduler.step_away()
            return
        request = Request()
        with (
            as_current(self._device.torch_device if self._device else torch.device("cpu")),
            # A backward pass on autograd's own thread would wait for this turn for ever.
            torch.autograd.set_multithreading_enabled(False),
        ):
            try:
                scheduler.arrive(request)
                yield request
                self._leave(request, None)
            except BaseException as error:
                self._leave(request, error)
                raise

    @contextlib.contextmanager
    def one_pass(self, entry: object, *, whole: bool) -> Iterator[None]:
        """One trip through the weights, which concurrent requests share. It needs the turn.

        `entry` identifies the module that is called, which is the `whole` model or a part of it.
        """
        scheduler = self._scheduler
        request = scheduler.running()
        assert request
        try:
            is_first = scheduler.join_pass(request)
            self._tapes.begin_pass()
            if is_first:
                self._entries = {}
                self._metrics.begin_pass(self._residency)
            scheduler.let_others_join(request)
            yield
            self._entries[entry] = whole
        except BaseException as error:
            if scheduler.running() is request and not isinstance(error, Exception):
                self._needs_reset = True
            raise
        finally:
            scheduler.close_gate()
            is_last = scheduler.is_last_in_pass(request)
            if is_last:
                self._end_pass()
            self._tapes.end_pass()
            request.in_pass = False
        if is_last:
            self._lender.release_all()
        scheduler.step_away()

    def check_usable(self) -> None:
        self._loop.check_usable()

    def on_resume(self, request: Request) -> None:
        if self._needs_reset:
            self._reset()
        if self._device and self._last_turn:  # It may have run on another stream.
            self._device.compute_waits_for(self._last_turn)
        if state := self._state():
            state.switch_to(request, alone=not self._scheduler.is_shared)

    def on_pause(self) -> None:
        if self._device:
            self._last_turn = self._device.mark_compute()

    def _end_pass(self) -> None:
        self._buffers.end_pass()
        self._metrics.end_pass(succeeded=bool(self._entries))
        if not self._entries:  # Every request in it failed.
            self._forecast.restart_pass()
            return
        ran_whole_model = any(self._entries.values())
        repeats_last_pass = self._entries.keys() & self._last_entries.keys()
        if ran_whole_model or repeats_last_pass:
            self._forecast.finish_pass()
        else:
            self._forecast.finish_one_off()
        self._last_entries = self._entries
        if isinstance(self._forecast, LoadOrder) and not self._needs_reset:
            self._lender.give_back_ring()  # A model that is resident as a whole is done with it.

    def _leave(self, request: Request, error: BaseException | None) -> None:
        """End a request. Ctrl-C may cut this short, and it is then run again."""
        try:
            if self._scheduler.reclaim(request) and not self._loop.closed:
                self._clean_up_after(error)
        finally:
            self._scheduler.depart(request)

    def _clean_up_after(self, error: BaseException | None) -> None:
        alone = not self._scheduler.is_shared
        is_interrupt = error is not None and not isinstance(error, Exception)
        if is_interrupt or (error is not None and alone):
            self._needs_reset = True
        if state := self._state():
            state.save()
        if alone and error is None:
            self._lender.release_all()
        elif alone and not is_interrupt:
            with contextlib.suppress(LayerfeedError):
                self._reset()  # It stops the reads. If it is cut short, the next turn does it.
        self.on_pause()

    def _reset(self) -> None:
        self._lender.reset()
        self._needs_reset = False

    def _state(self) -> RequestState | None:
        return self._request_state() if self._request_state else None
