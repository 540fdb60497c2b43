"""`plan` for mixtures of experts and for slow connections, and the advice that it gives."""

import re
from dataclasses import replace

import pytest
import torch

from layerfeed import plan, quantize
from layerfeed.api.options import parse_options
from layerfeed.common.sizes import parse_size
from layerfeed.planning import probes, workload
from layerfeed.planning.advice import advise
from layerfeed.planning.estimate import estimate
from layerfeed.planning.probes import Speed
from layerfeed.planning.streams import Routing, Stream, seconds_with_routing
from tests.support.checkpoints import IDS, weight_bytes, write_llama
from tests.support.file_server import FileServer
from tests.support.hub_server import HubServer

MB = 10**6
EXPERT = 3 * 64 * 512 * 4


@pytest.fixture(autouse=True)
def _brief_timing_of_the_device(monkeypatch):
    monkeypatch.setattr(workload, "ENOUGH_SECONDS", 0)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """25 MB of experts in float32, and dense parts that any budget keeps."""
    fields = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
    folder = tmp_path_factory.mktemp("mixture")
    return write_llama(folder, kind="qwen3_moe", num_hidden_layers=4, **fields)


@pytest.fixture(scope="module")
def found(mixture):
    with FileServer(mixture) as server:
        return estimate(*parse_options(server.url, {"device": "cpu", "host_memory": "14MB"}))


def stream_of(size, *, rate=400 * MB, latency=0.03, ring_size=256 * MB, overlaps=True, remote=1):
    speed = Speed(elapsed=1 / rate, reading=1 / rate, latency=latency)
    return Stream(
        size=size,
        remote_share=remote,
        from_source=speed,
        from_disk=speed,
        link_bytes_per_second=rate,
        ring_size=ring_size,
        overlaps=overlaps,
    )


def test_experts_are_probed_through_their_own_ring(mixture, monkeypatch):
    monkeypatch.setattr(probes, "ENOUGH_SECONDS", 1000)  # So it goes on to the largest sample.
    with FileServer(mixture) as server:
        planned = plan(server.url, device="cpu", host_memory="14MB")
    sizes = [len(request.range) for request in server.requests if request.is_for_weights]
    assert sizes.count(EXPERT) >= 8
    assert planned.seconds_per_token * planned.link_bytes_per_second > planned.bytes_per_token


def test_a_small_sample_is_spread_over_the_connections(mixture, monkeypatch):
    monkeypatch.setattr(probes, "ENOUGH_SECONDS", 0)  # As on a slow link, the first is enough.
    monkeypatch.setattr(probes, "_LATENCIES_IN_A_SAMPLE", 0)
    with FileServer(mixture) as server:
        found = estimate(*parse_options(server.url, {"device": "cpu", "host_memory": "14MB"}))
    ranges = [request.range for request in server.requests if request.is_for_weights]
    sample = ranges[max(n for n, asked in enumerate(ranges) if len(asked) == 1) + 1 :]
    assert len(sample) == found.allocation.host_experts.ring // EXPERT > 4
    assert sum(map(len, sample)) < EXPERT


@pytest.mark.parametrize(
    ("rate", "size", "guesses", "measured"),
    [
        (400 * MB, 443 * MB, False, 2.48),
        (400 * MB, 487 * MB, True, 1.39),
        (200 * MB, 520 * MB, True, 2.84),
    ],
)
def test_the_waits_for_routers_agree_with_runs_of_granite(rate, size, guesses, measured):
    routing = Routing(
        layers=24,
        picks=8,
        missed_share=0.73,
        guesses=guesses,
        shared_seconds=0.1,
        expert_seconds=0.15,
    )
    seconds = seconds_with_routing(None, stream_of(size, rate=rate), routing)
    assert seconds == pytest.approx(measured, rel=0.25)


def test_dense_units_are_read_while_a_layer_waits_if_their_ring_has_room():
    routing = Routing(
        layers=10, picks=2, missed_share=1, guesses=False, shared_seconds=0, expert_seconds=0
    )
    experts = stream_of(400 * MB, latency=0.1)  # A second of reading, and one of waiting.
    assert seconds_with_routing(stream_of(400 * MB), experts, routing) == pytest.approx(2)
    cramped = stream_of(400 * MB, overlaps=False)
    assert seconds_with_routing(cramped, experts, routing) == pytest.approx(3)


def limited_by(found, stage, streams, seconds=100, **changes):
    stages = dict.fromkeys(found.stages, 1.0) | {stage: 100.0}
    return advise(replace(found, stages=stages, streams=streams, plain_seconds=seconds, **changes))


def test_advice_fits_the_limit(found):
    """The sizes are those of DeepSeek-V3 in 4 GB: the rings are small beside the model."""
    tight = [stream_of(34_000 * MB, ring_size=500 * MB, overlaps=False, remote=0)]
    assert limited_by(found, "compute", tight).startswith("A faster device")
    assert limited_by(found, "disk", tight).startswith("A faster disk")
    assert "converts" in limited_by(found, "compute", tight, converting_seconds=80)
    assert "room to read ahead" in limited_by(found, "compute", tight, seconds=160)
    assert "prefetching" in limited_by(found, "compute", tight, seconds=160, reads_ahead=False)
    assert "no more reading" not in limited_by(found, "disk", tight)  # A batch picks more experts.


def test_a_small_ring_is_blamed_only_on_a_link_that_it_leaves_idle(found):
    fast = stream_of(500 * MB, ring_size=8 * MB, rate=100 * MB)
    slow = stream_of(500 * MB, ring_size=8 * MB, rate=1 * MB)
    assert "room to read ahead" in limited_by(found, "network", [fast])
    assert "disk_cache" in limited_by(found, "network", [slow])


def test_the_advised_room_ends_the_network_reads_of_a_mixture(mixture, found, tmp_path):
    advice = limited_by(found, "network", [])
    more = parse_size(re.match(r"(.*) more of disk_cache or host_memory", advice)[1], "advice")
    with FileServer(mixture) as server:
        for options in (
            {"host_memory": 14 * MB, "disk_cache": more, "cache_dir": tmp_path},
            {"host_memory": 14 * MB + more},
        ):
            assert plan(server.url, device="cpu", **options).network_bytes_per_token == 0


def test_compression_is_advised_where_its_copy_fits(mixture, found, tmp_path):
    advice = limited_by(found, "network", [])
    size = parse_size(
        re.search(r'compression="4bit", whose lossy copy of (.*) fits', advice)[1], ""
    )
    quantize(mixture, tmp_path, group_size=32)
    assert size == pytest.approx(weight_bytes(tmp_path), rel=0.15)
    assert "compression" not in limited_by(found, "network", [], free_disk=size // 2)
    assert "compression" not in limited_by(found, "disk", [])
    quantized = estimate(*parse_options(tmp_path, {"device": "cpu", "host_memory": "min"}))
    assert "compression" not in limited_by(quantized, "network", [])


@pytest.mark.parametrize(("stored", "run"), [("float16", "bfloat16"), ("bfloat16", "float32")])
def test_packing_is_advised_by_the_dtype_that_is_stored(tmp_path, stored, run):
    folder = write_llama(tmp_path, dtype=getattr(torch, stored))
    options = {"device": "cpu", "host_memory": "min", "dtype": run}
    advice = limited_by(estimate(*parse_options(folder, options)), "network", [])
    assert ("layerfeed pack" in advice) == (stored == "bfloat16")


def test_a_model_in_the_disk_cache_is_planned_offline(stream, tiny, tmp_path, hub_cache):
    with HubServer(tiny) as hub:
        options = {"disk_cache": "1GB", "cache_dir": tmp_path / "cache", **hub.options}
        stream("org/model", **options)(IDS)
    planned = plan("org/model", device="cpu", host_memory="min", local_files_only=True, **options)
    assert planned.kept_on_disk > 0 == planned.network_bytes_per_token
