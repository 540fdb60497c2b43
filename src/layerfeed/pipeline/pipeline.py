"""Puts the parts of the pipeline together, and takes them apart again."""

import contextlib
from collections.abc import Sequence

import torch

from layerfeed.checkpoint.source import Source
from layerfeed.pipeline.backward import Tapes
from layerfeed.pipeline.budget import Allocation, Budget
from layerfeed.pipeline.buffers import WorkBuffers
from layerfeed.pipeline.devices.free_memory import free_bytes, shares_host_memory
from layerfeed.pipeline.devices.interface import Device, as_current
from layerfeed.pipeline.forecast import Forecast, LoadOrder
from layerfeed.pipeline.guessing import Guessing, obstacle_to_guessing
from layerfeed.pipeline.lender import Lender
from layerfeed.pipeline.lifecycle import Lifecycle
from layerfeed.pipeline.metrics import Metrics
from layerfeed.pipeline.queues.opening import open_queues
from layerfeed.pipeline.reader import Reader, chunk_size_for
from layerfeed.pipeline.residency import Convert, Residency
from layerfeed.pipeline.scheduler import Scheduler
from layerfeed.pipeline.units import Unit, split_experts


class Pipeline:
    """Brings units from a source to where they are computed on, within an allocation.

        with pipeline.lifecycle.turn(), pipeline.lifecycle.one_pass("model", whole=True):
            for unit in units:
                loaded = pipeline.lender.lend(unit)

    The `reader` fills the queues, and the `lender` hands out what they hold. The `residency` knows
    what is in memory for good. The `scheduler` decides which request runs, and the `lifecycle`
    begins and ends requests and passes. The `tapes` say what backward passes will need. `device` is
    None when the CPU computes.
    """

    def __init__(
        self,
        source: Source,
        units: Sequence[Unit],
        allocation: Allocation,
        device: Device | None,
        *,
        convert: Convert | None = None,
        read_ahead: bool = True,
        progress: bool = False,
    ) -> None:
        self.source = source
        self.units = units
        self.allocation = allocation
        self.reader = Reader(source, chunk_size_for(allocation.host.ring))
        self.residency = Residency(allocation, convert)
        self.scheduler = Scheduler(exclusive=device is not None and device.is_exclusive)

        torch_device = device.torch_device if device else torch.device("cpu")
        with as_current(torch_device), contextlib.ExitStack() as on_failure:
            self._queues = open_queues(self.reader, units, allocation, device, source.timeline)
            on_failure.callback(self._queues.close)
            self.device = self._queues.device
            self.buffers = WorkBuffers(allocation, self.device)
            on_failure.pop_all()
        self._has_memory = True
        self.on_close = contextlib.ExitStack()  # For others who hold a part of the allocation.

        dense, experts = split_experts(units)
        all_resident = all(map(self.residency.keeps, dense))
        forecast = LoadOrder(dense) if all_resident else Forecast(dense)
        self.tapes = Tapes(self.scheduler)
        self.guessing = Guessing(obstacle_to_guessing(experts, allocation, read_ahead=read_ahead))
        self.metrics = Metrics(
            source,
            self.reader,
            self.scheduler,
            units,
            allocation,
            self.device,
            self.guessing,
            (self._queues.experts or self._queues.dense).expert_reads.counts,
            progress=progress,
        )
        self.lender = Lender(
            units,
            self._queues,
            forecast,
            self.tapes,
            self.residency,
            self.scheduler,
            self.buffers,
            self.metrics,
            read_ahead=read_ahead,
        )
        self.lifecycle = Lifecycle(
            source.loop,
            self.scheduler,
            self.lender,
            forecast,
            self.tapes,
            self.residency,
            self.buffers,
            self.metrics,
            self.device,
        )

    @property
    def routes_experts(self) -> bool:
        """Whether experts are read one by one, as their router picks them."""
        return self._queues.experts is not None

    @property
    def lends_whole_blocks(self) -> bool:
        """Whether requests wait between blocks. Otherwise they wait inside one, and hold more."""
        return not (self.routes_experts or self.allocation.companion)

    def unfilled_host_bytes(self) -> int:
        """The host memory that has been mapped and not yet touched."""
        allocation = self.allocation
        host = self._queues.dense.unfilled_host_bytes()
        if self._queues.experts:
            host += self._queues.experts.unfilled_host_bytes()
        if not self.metrics.passes:
            host += allocation.host.ring + allocation.host_experts.ring
            if self.device is None:
                host += allocation.scratch + allocation.tile
        return host

    def unclaimed(self) -> Budget:
        """The part of the budgets that the system still counts as free, and that will be taken."""
        host = self.unfilled_host_bytes()
        to_come = self.residency.bytes_to_convert()
        if not self.guessing.has_begun:
            to_come += self.allocation.routers
        return Budget(host, to_come) if self.device else Budget(host + to_come)

    def spare_bytes(self, device: torch.device) -> int:
        """The memory that is free on the device that computes, less what the weights will take."""
        with self.lifecycle.turn():
            free = free_bytes(device, unfilled=self.unfilled_host_bytes())
            unclaimed = self.unclaimed()
        for_weights = unclaimed.device or 0
        if device.type == "cpu" or shares_host_memory(device):
            for_weights += unclaimed.host
        return max(0, free - for_weights)

    def close(self) -> None:
        """Stop reading and free the memory. A pass in another thread ends with an error."""
        loop = self.source.loop
        loop.close()
        # The loop's threads cannot wait for their own reads. The memory then goes when collected.
        if loop.forked or loop.is_own_thread():
            return
        self.scheduler.wait_until_idle()
        self.metrics.progress.close()
        self.lender.close()
        self.residency.clear()
        self.on_close.close()
        if self._has_memory:
            self._has_memory = False
            self._queues.close()
            self.buffers.close()
        self.reader.forget()
