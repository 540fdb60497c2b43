"""Measuring the streams of a pass, with a probe for each."""

from collections.abc import Sequence
from pathlib import Path

from layerfeed.checkpoint.source import Source
from layerfeed.models.settings import Settings
from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.traffic import Traffic, traffic
from layerfeed.pipeline.units import Unit, stored_size
from layerfeed.planning.probes import PipelineProbe
from layerfeed.planning.streams import Stream
from layerfeed.planning.typical_pass import DeviceTimes, TypicalPass
from layerfeed.planning.workload import Workload
from layerfeed.storage.cache.offline import KeepsRecord

_AMPLE_RING = 256 << 20  # For probing a model that stays in memory, and so has no ring.


class StreamTimer:
    """Times each stream through its own ring, while a stand-in does that stream's computing."""

    def __init__(
        self,
        source: Source,
        one_pass: TypicalPass,
        allocation: Allocation,
        workload: Workload,
        device: DeviceTimes,
        settings: Settings,
    ) -> None:
        self._source = source
        self._pass = one_pass
        self._allocation = allocation
        self._workload = workload
        self._read_ahead = settings.read_ahead
        # The stand-in is neither quantized nor converted. It gets the bytes that take it as long.
        work_size = device.compute * workload.bytes_per_second
        read_size = stored_size(one_pass.streamed) + one_pass.missed_size
        self._work_per_byte = work_size / read_size if read_size else 0

    def time_streams(self) -> tuple[Stream | None, Stream | None, float]:
        """The dense units' stream and the experts', if they are read, and the link's speed."""
        one_pass = self._pass
        allocation = self._allocation
        dense_traffic = traffic(self._source, one_pass.streamed, allocation)
        expert_traffic = traffic(self._source, one_pass.experts, allocation)
        # Planning leaves the real cache alone, unless nothing else can be read.
        folder = None
        if self._source.cache and not self._runs_from_the_cache():
            folder = self._source.cache.folder.nearest_existing()
            self._source.cache = None

        dense = experts = None
        if one_pass.streamed:
            size = stored_size(one_pass.streamed)
            dense = self._time(one_pass.streamed, size, dense_traffic, allocation.host.ring, folder)
        if one_pass.missed_share:
            ring_size = allocation.host_experts.ring
            size = round(one_pass.missed_size)
            experts = self._time(one_pass.experts, size, expert_traffic, ring_size, folder)
        streams = [stream for stream in (dense, experts) if stream and stream.size]
        if not streams:  # All is read once, before the first token.
            streams = [self._time(one_pass.recurring, 1, dense_traffic, _AMPLE_RING, None)]
        seconds = sum(stream.size / stream.link_bytes_per_second for stream in streams)
        return dense, experts, sum(stream.size for stream in streams) / seconds

    def _runs_from_the_cache(self) -> bool:
        store = self._source.loop.store.inner
        is_offline = isinstance(store, KeepsRecord) and store.offline
        reads = (read for unit in self._pass.recurring + self._pass.experts for read in unit.reads)
        return is_offline and all(self._source.is_on_disk(read.extent) for read in reads)

    def _time(
        self,
        units: Sequence[Unit],
        size: int,
        split: Traffic,
        ring_size: int,
        cache_folder: Path | None,
    ) -> Stream:
        source = self._source
        # Some of a Hub model's files may be local, and the network is what needs measuring.
        remote = [unit for unit in units if not source.is_on_disk(unit.reads[0].extent)]
        probe = PipelineProbe(
            source,
            remote or units,
            ring_size,
            self._allocation,
            self._compute,
            read_ahead=self._read_ahead,
        )
        from_source = from_disk = probe.time_source()
        link_bytes_per_second = probe.packed_share() / from_source.reading
        if cache_folder and split.cached_bytes:
            from_disk = probe.time_cache(cache_folder)
        return Stream(
            size=size,
            remote_share=split.network_bytes / max(1, split.total),
            from_source=from_source,
            from_disk=from_disk,
            link_bytes_per_second=link_bytes_per_second,
            ring_size=ring_size,
            overlaps=probe.overlaps,
        )

    def _compute(self, unit_size: int) -> None:
        self._workload.run(unit_size * self._work_per_byte, streamed=True)
