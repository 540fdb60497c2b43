"""The compute stage's view of the pipeline: ask for a unit, get its bytes."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Protocol

import torch

from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import LayerfeedError
from layerfeed.common.progress import ProgressBar
from layerfeed.pipeline.budget import Allocation, Budget
from layerfeed.pipeline.devices.host_memory import HostMemory
from layerfeed.pipeline.devices.interface import Device, Event, TransferTimes, as_current
from layerfeed.pipeline.forecast import Forecast
from layerfeed.pipeline.queues.experts import ExpertQueue
from layerfeed.pipeline.queues.host import HostQueue
from layerfeed.pipeline.queues.opening import open_queues
from layerfeed.pipeline.reader import Reader, chunk_size_for
from layerfeed.pipeline.scheduler import Request, Scheduler
from layerfeed.pipeline.stats import Stats
from layerfeed.pipeline.units import Loaded, Unit, Use, picked_share, split_experts

_MOST_HELD = 32


class ModuleState(Protocol):
    """What the model itself keeps for the call that is running."""

    def switch_to(self, call: Request, *, alone: bool) -> None: ...

    def save(self) -> None: ...


class Pipeline:
    """Lends one unit at a time, to one thread at a time. All methods need a `turn`.

    A unit's memory is valid until the next unit is acquired or the turn ends, except that
    `resident` units stay for good, and a companion until the next companion. Experts are lent
    beside the other units, so a block stays at hand while its experts pass.
    """

    def __init__(
        self,
        source: Source,
        units: Sequence[Unit],
        allocation: Allocation,
        device: Device | None,
        *,
        read_ahead: bool = True,
        progress: bool = False,
    ) -> None:
        self.source, self.loop = source, source.loop
        self.allocation = allocation
        self.resident = frozenset(allocation.resident)
        self.progress = ProgressBar(progress)
        self.current: Unit | None = None
        self.passes = self.tokens = 0
        self.reader = Reader(source, chunk_size_for(allocation.host.ring))
        self._positions = {unit: position for position, unit in enumerate(units)}
        self._take_memory(units, device, read_ahead=read_ahead)
        units, experts = split_experts(units)
        self.lends_whole_blocks = not (experts or allocation.companion)
        self.streamed_bytes = sum(unit.stored_size for unit in allocation.streamed(units))
        missed = allocation.expert_misses(experts) * picked_share(experts)
        self.streamed_bytes += round(missed * sum(unit.stored_size for unit in experts))
        self.transferred_bytes = allocation.transferred_bytes(units, experts)
        self.recurring = [unit for unit in units if unit.recurs]
        self._order = Forecast([unit for unit in units if unit.use is not Use.LOOKUP])
        # If all is kept, it is loaded in one fixed order, so that no forecast can waste a read.
        self._load_order: list[Unit] = []
        if len(self.resident) == len(units):
            self._load_order = sorted(units, key=lambda u: (u.use is Use.ONCE, not u.is_embedding))
        self._wants_prelude = False
        self._read_ahead = read_ahead
        self._companion: tuple[Unit, Loaded] | None = None
        self._loaded: Loaded | None = None
        self._settled: dict[Unit, Loaded | None] = {}
        # Two threads must not use Apple's GPU at once.
        self.scheduler = Scheduler(self, exclusive=self._torch_device.type == "mps")
        self.module_state: Callable[[], ModuleState | None] = lambda: None
        self._entries: dict[object, bool] = {}
        self._last_entries: dict[object, bool] = {}
        self._pass_began = (0.0, 0.0)
        self._last_turn: Event = None
        self._needs_reset = False
        self._held: deque[torch.Tensor] = deque(maxlen=_MOST_HELD)
        self._compute_seconds = 0.0
        self._computing: tuple[str, float] | None = None

    @contextlib.contextmanager
    def turn(self) -> Iterator[Request]:
        self.check_usable()  # Before any lock, which a fork may have copied while held.
        if call := self.scheduler.running():
            yield call
            return
        if call := self.scheduler.mine():
            self.scheduler.arrive(call)
            yield call
            self.scheduler.step_away()
            return
        # An exception, Ctrl-C above all, can land between any two lines of bookkeeping.
        call = Request()
        with as_current(self._torch_device):
            try:
                self.scheduler.arrive(call)
                yield call
                self._leave(call, None)
            except BaseException as error:
                self._leave(call, error)
                raise

    @contextlib.contextmanager
    def one_pass(self, entry: object, *, whole: bool) -> Iterator[None]:
        """A trip through the weights by `entry`, the `whole` model or a part. Calls share it."""
        call = self.scheduler.running()
        assert call
        try:
            if self.scheduler.join_pass(call):
                self._begin_pass()
            self.scheduler.let_others_join(call)
            yield
            self._entries[entry] = whole
        except BaseException as error:
            self._needs_reset |= self.scheduler.running() is call and not isinstance(
                error, Exception
            )
            raise
        finally:
            self.scheduler.close_gate()
            if is_last := self.scheduler.is_last_in_pass(call):
                self._end_pass()
            call.in_pass = False
        if is_last:
            self._release_all()
        self.scheduler.step_away()

    def is_my_pass(self) -> bool:
        """Whether the calling thread is inside a pass. Needs no turn."""
        return bool((call := self.scheduler.running()) and call.in_pass)

    def wait_for(self, unit: Unit, *, is_one_off: bool = False) -> None:
        """Let other calls finish with the unit in hand. Every loan of this call ends."""
        if not (self._companion and self._companion[0] is unit):
            in_order = unit.recurs and not is_one_off and self.is_my_pass()
            self.scheduler.wait_for(unit, (int(in_order), self._positions[unit]))

    def check_usable(self) -> None:
        self.loop.check_usable()

    def resumes(self, call: Request) -> None:
        if self._needs_reset:
            self._reset()
        if self._device and self._last_turn:  # It may have run on another stream.
            self._device.compute_waits_for(self._last_turn)
        if module_state := self.module_state():
            module_state.switch_to(call, alone=not self.scheduler.is_shared)

    def pauses(self) -> None:
        self._last_turn = self._device and self._device.mark_compute()

    def acquire(self, unit: Unit, one_off: Sequence[Unit] | None = None) -> Loaded:
        """With a `one_off`, this unit and those are wanted just this once, before all others."""
        if self.experts and unit.use is Use.ROUTED:
            self._computing_on(None)
            expert = self.experts.acquire(unit)
            self._computing_on(unit.name)
            return expert
        if unit is self.current and self._loaded:
            return self._loaded
        if self._companion and self._companion[0] is unit:
            return self._companion[1]
        if loaded := self._settled.get(unit):
            self.moved_on_to(unit)
            return loaded
        if unit.companion and unit.companion not in self._settled:
            self.acquire(unit.companion)

        if one_off is None and self.is_my_pass():
            self._order.advance(unit)
        used, self.current = [self.current] if self.current else [], None
        self._computing_on(None)
        loaded = self._queue.get(unit, self._upcoming(one_off or ()), used)
        self._computing_on(unit.name)
        self.progress.advance(unit.stored_size)
        self.current, self._loaded = unit, loaded
        if unit in self.resident:
            if unit not in self.allocation.converted:
                self._settled[unit] = loaded
        elif unit.is_companion:
            memory = self._companion_memory[: len(loaded.memory)].copy_(loaded.memory)
            self._loaded = Loaded(memory, loaded.layout)
            self._companion = unit, self._loaded
        return self._loaded

    def due_before(self, unit: Unit) -> list[Unit]:
        """Resident units that the caller is to acquire first."""
        if not (self._load_order and self.is_my_pass()) or unit in self._settled or unit.picks:
            return []
        self._wants_prelude |= unit.use is Use.ONCE
        earlier = self._load_order[: self._load_order.index(unit)]
        return [other for other in earlier if other not in self._settled]

    def moved_on_to(self, unit: Unit | None) -> None:
        """A resident unit is in use."""
        moved = self.current and unit and not unit.is_companion
        if moved and not self.scheduler.others_may_need(self.current):
            self.release()

    def release(self) -> None:
        """The current unit is not needed for now, so reading can go on into its room."""
        if self.current:
            self.scheduler.close_gate()
            used, self.current = [self.current], None
            self._queue.read_ahead(self._upcoming(), used)
            self._computing_on("kept weights")

    def hold(self, tensor: torch.Tensor) -> None:
        """Keep a tensor alive while a foreign kernel may have its address."""
        self._held.append(tensor)

    def retire(self, unit: Unit) -> None:
        """The caller has kept what it needs of a converted unit."""
        self._settled[unit] = None
        self.release()

    def transfer_times(self) -> TransferTimes:
        """Wait for the queued computing, and return the totals since the first such call."""
        return self._device.transfer_times() if self._device else TransferTimes()

    def unclaimed(self) -> Budget:
        """The part of the budgets that the system still counts as free, and that will be taken."""
        allocation = self.allocation
        waiting = (unit for unit in allocation.converted if unit not in self._settled)
        converted = sum(unit.converted_size for unit in waiting)
        host = self._queue.unfilled_host_bytes()
        if self._queues.experts:
            host += self._queues.experts.unfilled_host_bytes()
        if not self.passes:
            host += allocation.host.ring + allocation.host_experts.ring
            host += 0 if self._device else allocation.scratch + allocation.tile
        return Budget(host, converted) if self._device else Budget(host + converted)

    def stats(self) -> Stats:
        """Needs no turn."""
        total = self.allocation.total
        return Stats(
            passes=self.passes,
            tokens=self.tokens,
            bytes_read=self.source.bytes_read,
            bytes_from_cache=self.source.cache.bytes_hit if self.source.cache else 0,
            requests=self.source.requests,
            retries=self.loop.store.retries,
            read_seconds=self.reader.read_seconds,
            stall_seconds=self.reader.stall_seconds,
            compute_seconds=self._compute_seconds,
            host_bytes=total.host,
            device_bytes=total.device or 0,
            streamed_bytes=self.streamed_bytes,
        )

    def close(self) -> None:
        """Needs no turn: a pass in another thread ends with an error."""
        self.loop.close()
        # Our own threads cannot wait for the others. The memory unpins itself when it is collected.
        if self.loop.forked or threading.current_thread().name.startswith("layerfeed-"):
            return
        self.scheduler.wait_until_idle()
        self.progress.close()
        if hasattr(self, "_queue"):
            queues, self.experts = self._queues, None
            del self._queues, self._queue
            queues.close()
            del self.scratch, self.tile, self._companion_memory
        self.current = self._companion = self._loaded = None
        self._settled.clear()
        self.reader.forget()

    def _take_memory(
        self, units: Sequence[Unit], device: Device | None, *, read_ahead: bool
    ) -> None:
        allocation = self.allocation
        self._torch_device = device.torch_device if device else torch.device("cpu")
        with as_current(self._torch_device), contextlib.ExitStack() as on_failure:
            self._queues = open_queues(self.reader, units, allocation, device, self.source.timeline)
            on_failure.callback(self._queues.close)
            self._queue, experts, self._device = self._queues
            self.experts = ExpertQueue(experts, read_ahead=read_ahead) if experts else None
            self.scratch = self._empty(allocation.scratch)
            self.tile = HostMemory(allocation.tile).tensor
            self._companion_memory = self._empty(allocation.companion)
            on_failure.pop_all()

    def _begin_pass(self) -> None:
        self._entries, self._pass_began = {}, (time.perf_counter(), self.reader.stall_seconds)
        if self.progress.enabled:
            left = (unit for unit in self.recurring if unit not in self._settled)
            self.progress.begin_pass(self.passes + 1, sum(unit.stored_size for unit in left))
        self._computing_on("kept weights" if self._settled else None)

    def _end_pass(self) -> None:
        began, stalled = self._pass_began
        self._held.clear()
        self._computing_on(None)
        self.source.timeline.add("pass", f"pass {self.passes + 1}", began)
        self._compute_seconds += time.perf_counter() - began - (self.reader.stall_seconds - stalled)
        if not self._entries:  # Every call in it failed.
            self._order.restart_pass()
            return
        if any(self._entries.values()) or self._entries.keys() & self._last_entries.keys():
            self._order.finish_pass()
        else:
            self._order.finish_one_off()
        self._last_entries = self._entries
        self.passes += 1
        if self._load_order and isinstance(self._queue, HostQueue) and not self._needs_reset:
            self.release()
            self._queue.give_back_idle_pages()
            self._computing_on(None)

    def _release_all(self) -> None:
        """Nothing is on loan, so reading goes on into the next pass."""
        self._companion = None
        self.release()
        if self.experts:
            self.experts.release()

    def _leave(self, call: Request, error: BaseException | None) -> None:
        try:
            if self.scheduler.reclaim(call) and not self.loop.closed:
                alone = not self.scheduler.is_shared
                self._needs_reset |= error is not None and (
                    alone or not isinstance(error, Exception)
                )
                if module_state := self.module_state():
                    module_state.save()
                if alone and error is None:
                    self._release_all()
                elif alone and isinstance(error, Exception):
                    with contextlib.suppress(LayerfeedError):
                        self._reset()  # Stops the reads. If it is cut short, the next turn does it.
                self.pauses()
        finally:
            self.scheduler.depart(call)

    def _upcoming(self, one_off: Sequence[Unit] = ()) -> Iterator[Unit]:
        if not self._read_ahead:
            return iter(())
        units: Iterable[Unit] = one_off
        if self._load_order and self.is_my_pass():
            units = (u for u in self._load_order if self._wants_prelude or u.use is not Use.ONCE)
        elif not self._load_order and (self.is_my_pass() or self.passes):
            units = chain(one_off, self._order.upcoming())
        return (unit for unit in units if unit not in self._settled)

    def _computing_on(self, name: str | None) -> None:
        if self._computing:
            self.source.timeline.add("compute", *self._computing)
        self._computing = (name, time.perf_counter()) if name and self.is_my_pass() else None

    def _reset(self) -> None:
        self.current = self._companion = self._loaded = None
        self._order.restart_pass()
        self._queue.reset()
        if self.experts:
            self.experts.reset()
        self._needs_reset = False

    def _empty(self, size: int) -> torch.Tensor:
        return self._device.empty(size) if self._device else HostMemory(size).tensor
