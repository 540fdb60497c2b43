"""The one change that would speed a run up most."""

from layerfeed.common.sizes import format_size
from layerfeed.planning.estimate import Estimate
from layerfeed.planning.streams import Stream
from layerfeed.quantizing.plan import WORTH_QUANTIZING

_PACKED_SHARE = 0.68  # What `layerfeed pack` leaves of bfloat16 weights.
# A pass that takes this much longer than its busiest stage has its stages waiting for each other.
_POOR_OVERLAP = 1.25
# A smaller ring has too few requests in flight, unless the link takes many latencies to fill it.
_RING_FOR_A_NETWORK = 16 << 20
_LATENCIES_TO_FILL_A_RING = 10
_CACHE_MARGIN = 1.02  # For the cache's own records, and for rounding.
_SHARE_WORTH_PACKING = 0.75


def advise(found: Estimate) -> str:
    if _lacks_reading_ahead(found):
        if not found.reads_ahead:
            return "Leave prefetching on: without it, reading and computing wait for each other."
        return "More host_memory: there is too little room to read ahead of the computing."
    if found.bottleneck == "network":
        return _for_a_network(found)
    if found.bottleneck == "disk":
        return _for_a_disk(found)
    if found.bottleneck == "transfer":
        return f"More device_memory: copying weights to the device is the limit. {_sharing(found)}"
    if found.converting_seconds > found.stages["compute"] / 2:
        memory = "host_memory" if found.allocation.device is None else "device_memory"
        return (
            f"A faster device, or enough {memory} for the whole model: most of the computing "
            "converts weights again for each token. A dtype other than the stored one adds to that."
        )
    return "A faster device: reading already keeps up."


def _lacks_reading_ahead(found: Estimate) -> bool:
    """Whether small rings cost time. Being small beside the model costs none by itself."""
    streams = found.streams
    if found.bottleneck == "network" and any(map(_starves_the_link, streams)):
        return True
    is_cramped = found.lacks_room_to_guess or not all(stream.overlaps for stream in streams)
    return is_cramped and found.plain_seconds > _POOR_OVERLAP * found.stages[found.bottleneck]


def _starves_the_link(stream: Stream) -> bool:
    speed = stream.from_source
    fills_quickly = stream.ring_size * speed.reading < _LATENCIES_TO_FILL_A_RING * speed.latency
    return stream.remote_share > 0 and stream.ring_size < _RING_FOR_A_NETWORK and fills_quickly


def _for_a_network(found: Estimate) -> str:
    more = format_size(found.not_kept.network_bytes * _CACHE_MARGIN)
    # Memory holds weights unpacked, so it would take more of it.
    options = "disk_cache" if found.packed else "disk_cache or host_memory"
    advice = f"{more} more of {options} would end the network reads."
    is_smaller = found.int4_bytes < WORTH_QUANTIZING * found.model_bytes
    if is_smaller and found.int4_bytes * _CACHE_MARGIN < found.free_disk:
        size = format_size(found.int4_bytes)
        advice += f' So would compression="4bit", whose lossy copy of {size} fits on this disk.'
    if not found.packed and found.bfloat16_share > _SHARE_WORTH_PACKING:
        advice += f" `layerfeed pack` cuts bfloat16 weights to about {_PACKED_SHARE:.0%}."
    return advice


def _for_a_disk(found: Estimate) -> str:
    per_token = found.per_token
    if found.packed and per_token.local_bytes:
        return "An unpacked copy, if the disk is fast: decoding can cost more than it saves."
    size = format_size((per_token.local_bytes + per_token.cached_bytes) / found.tokens_per_pass)
    advice = f"A faster disk, or more host_memory: {size} comes from the disk each token."
    return f"{advice} {_sharing(found)}"


def _sharing(found: Estimate) -> str:
    if found.allocation.host_experts.ring:
        return "A batch of prompts reads each expert once, however many of them pick it."
    return "A batch of prompts costs no more reading than one, and a draft shares it among tokens."
