"""The two streams of a pass, dense units and experts, and the time that they take together.

Dense units are known ahead, so reading them overlaps the computing. An expert is known only when
its router has run, unless it was guessed.
"""

from dataclasses import dataclass

from layerfeed.planning.probes import Speed

# The share of a layer's picks that are guessed a layer early, as measured on granite-3.1-1b-a400m.
# The wrong guesses that take their place are read too.
_FOUND_BY_GUESSING = 0.89


@dataclass(frozen=True, kw_only=True)
class Stream:
    """The `size` bytes that one ring takes in for each token, and how fast they come.

    `remote_share` of them come over the network, and the rest from this machine's disk.
    """

    size: float
    remote_share: float
    from_source: Speed
    from_disk: Speed
    link_bytes_per_second: float
    ring_size: int
    overlaps: bool

    @property
    def network_seconds(self) -> float:
        return self.size * self.remote_share * self.from_source.reading

    @property
    def disk_seconds(self) -> float:
        return self.size * (1 - self.remote_share) * self.from_disk.reading

    @property
    def reading_seconds(self) -> float:
        return max(self.network_seconds, self.disk_seconds)


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How one token goes through `layers` that each pick `picks` experts.

    `missed_share` of the picks must be read. `shared_seconds` is the computing that all tokens do,
    and `expert_seconds` the computing or the copying of the picks, whichever is longer.
    """

    layers: float
    picks: int
    missed_share: float
    guesses: bool
    shared_seconds: float
    expert_seconds: float

    @property
    def read_share(self) -> float:
        """The bytes of experts that are read for each that is needed."""
        return 2 - _FOUND_BY_GUESSING if self.guesses else 1


def stage_seconds(streams: list[Stream], *, compute: float, transfer: float) -> dict[str, float]:
    """How long each stage works in a pass, by the name that it has as a bottleneck."""
    return {
        "compute": compute,
        "transfer": transfer,
        "network": sum(stream.network_seconds for stream in streams),
        "disk": sum(stream.disk_seconds for stream in streams),
    }


def seconds_if_known_ahead(*streams: Stream | None) -> float:
    """The time of a pass. Disk and network work at once, but wait for the same computing."""
    over_network = 0.0
    by_faster_way = 0.0
    for stream in filter(None, streams):
        over_network += stream.size * stream.remote_share * stream.from_source.elapsed
        by_faster_way += stream.size * min(stream.from_source.elapsed, stream.from_disk.elapsed)
    return max(over_network, by_faster_way)


def seconds_with_routing(dense: Stream | None, experts: Stream | None, routing: Routing) -> float:
    """The time of a pass through a mixture, whose link idles while no pick is known."""
    chain = _chain_seconds(experts, routing)
    if dense:  # While a layer waits for its picks, these are read as far as their ring reaches.
        hidden_size = routing.layers * dense.ring_size if dense.overlaps else 0
        chain += dense.reading_seconds * max(0, 1 - hidden_size / dense.size)
    return max(chain, seconds_if_known_ahead(dense, experts))


def _chain_seconds(experts: Stream | None, routing: Routing) -> float:
    """The time to go from router to router, if every dense unit were at hand."""
    if experts is None:
        return routing.shared_seconds + routing.expert_seconds
    reading = experts.reading_seconds / routing.read_share
    slowest = experts.from_source if experts.remote_share else experts.from_disk
    # In a ring that holds one expert, the measured speed includes the wait for each.
    latency = slowest.latency if experts.overlaps else 0

    def seconds(late_share: float) -> float:
        """If that share of the missed picks is asked for only when the router has run."""
        slow_share = routing.missed_share * late_share * (experts.remote_share or 1)
        waiting_layers = routing.layers * (1 - (1 - slow_share) ** routing.picks)
        working = max(reading * late_share, routing.expert_seconds)
        return routing.shared_seconds + waiting_layers * latency + working

    if not routing.guesses:
        return seconds(1)
    # A right guess has a layer's lead, so at best two layers wait at once.
    return max(seconds(1 - _FOUND_BY_GUESSING), seconds(1) / 2)
