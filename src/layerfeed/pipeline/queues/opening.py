"""Opening the queues, and proving that copies to the device deliver the right bytes."""

import contextlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

from layerfeed.common.errors import LayerfeedError
from layerfeed.common.timeline import Timeline
from layerfeed.pipeline.budget import Allocation, Tier
from layerfeed.pipeline.devices.blocking import BlockingDevice
from layerfeed.pipeline.devices.interface import Device
from layerfeed.pipeline.queues.device import DeviceQueue
from layerfeed.pipeline.queues.host import HostQueue
from layerfeed.pipeline.reader import Reader
from layerfeed.pipeline.units import Unit, split_experts

log = logging.getLogger("layerfeed")
Queue = HostQueue | DeviceQueue


class Queues(NamedTuple):
    """A model's queues, and the device that they copy with, which may be a blocking stand-in."""

    dense: Queue
    experts: Queue | None
    device: Device | None

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for queue in filter(None, (self.dense, self.experts)):
                closing.callback(queue.close)


def open_queues(
    reader: Reader,
    units: Sequence[Unit],
    allocation: Allocation,
    device: Device | None,
    timeline: Timeline,
) -> Queues:
    """Take the queues' memory. If the copy stream fails its check, use blocking copies."""
    if queues := _open_and_check(reader, units, allocation, device, timeline):
        return queues
    assert device
    blocking = BlockingDevice(device.torch_device)
    if device.pinner:  # Otherwise its copies were blocking already.
        queues = _open_and_check(reader, units, allocation, blocking, timeline)
    if queues:
        log.warning(
            "A test pattern did not reach %s intact through pinned memory and a copy stream, so "
            "blocking copies are used. They passed the same test, but are slower and do not "
            "overlap computing. Another driver may mend it.",
            device.torch_device,
        )
        return queues
    raise LayerfeedError(
        f"A test pattern did not reach {device.torch_device} intact, even by a plain copy, so the "
        'model would give wrong numbers there. Check the card and its driver, or pass device="cpu".'
    )


def _open_and_check(
    reader: Reader,
    units: Sequence[Unit],
    allocation: Allocation,
    device: Device | None,
    timeline: Timeline,
) -> Queues | None:
    """Open the queues and test them. If that fails, nothing stays allocated or pinned."""

    def open_queue(members: Sequence[Unit], host: Tier, on_device: Tier | None) -> Queue:
        queue: Queue = HostQueue(reader, host, device.pinner if device else None)
        if device and on_device:
            assert isinstance(queue, HostQueue)
            largest_unit = max((unit.device_layout.size for unit in members), default=0)
            queue = DeviceQueue(queue, device, on_device, timeline, largest_unit)
        on_failure.callback(queue.close)
        return queue

    dense, experts = split_experts(units)
    with contextlib.ExitStack() as on_failure:
        dense_queue = open_queue(dense, allocation.host, allocation.device)
        expert_queue = None
        if experts:
            expert_queue = open_queue(experts, allocation.host_experts, allocation.device_experts)
        for queue in (dense_queue, expert_queue):
            if isinstance(queue, DeviceQueue) and not queue.copies_are_right():
                return None
        on_failure.pop_all()
    return Queues(dense_queue, expert_queue, device)
