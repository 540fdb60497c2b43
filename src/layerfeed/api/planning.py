"""`layerfeed.plan`: what a run would take, and what would help it most."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from layerfeed.api.options import parse_options
from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size
from layerfeed.common.wording import dtype_name
from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.units import stored_size
from layerfeed.planning.advice import advise
from layerfeed.planning.estimate import estimate
from layerfeed.planning.jobs.passes import Job
from layerfeed.planning.jobs.price import JobPrice
from layerfeed.quantizing.compression import with_compression

_DEFAULT_JOB = Job(rows=1, prompt_tokens=100, new_tokens=100)
_MOST = 10**12


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a run would take. It prints as a table; docs/planning.md defines each field."""

    source: str
    model_class: str
    device: str
    dtype: str
    model_bytes: int
    least_host_memory: int
    least_device_memory: int
    host_bytes: int
    device_bytes: int
    kept_on_device: int
    kept_on_host: int
    kept_on_disk: int
    bytes_per_token: int
    network_bytes_per_token: int
    first_token_network_bytes: int
    requests_per_token: int
    link_bytes_per_second: float
    tokens_per_pass: float
    seconds_per_token: float
    first_token_seconds: float
    bottleneck: str
    advice: str
    # These are None unless a job was priced.
    rows: int | None = None
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    job_rows_at_once: int | None = None
    job_passes: int | None = None
    job_bytes_read: int | None = None
    job_network_bytes: int | None = None
    job_seconds: float | None = None
    job_tokens_per_second: float | None = None
    job_bottleneck: str | None = None

    def __str__(self) -> str:
        return "\n".join(f"{name:<17}{text}" for name, text in self._rows() if text)

    def _rows(self) -> Iterator[tuple[str, str]]:
        size = format_size
        has_device = self.device != "cpu"
        yield "Source", self.source
        model = f"{self.model_class}, {size(self.model_bytes)}"
        yield "Model", f"{model}, {self.dtype} on {self.device}"

        least = f"{size(self.least_host_memory)} on the host"
        if has_device:
            least += f", {size(self.least_device_memory)} on the device"
        yield "Least memory", least
        if has_device:
            yield "Device", f"keeps {size(self.kept_on_device)}, takes {size(self.device_bytes)}"
        yield "Host", f"keeps {size(self.kept_on_host)}, takes {size(self.host_bytes)}"
        yield "Disk cache", f"keeps {size(self.kept_on_disk)}"

        per_token = f"{size(self.bytes_per_token)} in {self.requests_per_token:,} requests"
        yield "Read per token", f"{per_token}, at {size(self.link_bytes_per_second)}/s"
        if self.tokens_per_pass > 1:
            gain = f"about {self.tokens_per_pass:.1f} tokens a pass"
            yield "With the draft", f"{gain}, if it is a good one"
        yield "First token", _duration(self.first_token_seconds)
        each = _duration(self.seconds_per_token)
        yield "Later tokens", f"{each} each, limited by {self.bottleneck}"
        yield "100 tokens", _duration(self.first_token_seconds + 99 * self.seconds_per_token)

        if self.first_token_network_bytes:
            fetched = size(self.first_token_network_bytes + 99 * self.network_bytes_per_token)
            caution = "A bucket may charge for every byte and request."
            yield "Cost", f"{fetched} over the network for 100 tokens. {caution}"
        yield "Would help most", self.advice
        yield from self._job_rows()

    def _job_rows(self) -> Iterator[tuple[str, str]]:
        if self.job_seconds is None:
            return
        tokens = f"{self.prompt_tokens:,} tokens of prompt and {self.new_tokens:,} new"
        yield "Job", f"{self.rows:,} rows, each with {tokens}"
        yield "Job's passes", f"{self.job_passes:,}, with {self.job_rows_at_once:,} rows at once"
        read = format_size(self.job_bytes_read or 0)
        if self.job_network_bytes:
            read += f", of which {format_size(self.job_network_bytes)} over the network"
        yield "Job's reading", read
        speed = _rate(self.job_tokens_per_second or 0)
        limit = f"{speed} new tokens/s, limited by {self.job_bottleneck}"
        yield "Job's time", f"{_duration(self.job_seconds)}, at {limit}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))  # For notebooks.


def plan(
    source: str | os.PathLike[str],
    *,
    rows: int | None = None,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    **options: Any,
) -> Plan:
    """Estimate the memory, traffic and speed of `AutoModel.from_pretrained(source, **options)`.

    It reads the headers, then probes the link and the device for a few seconds. The times are for
    decoding one sequence.

    Any of `rows`, `prompt_tokens` and `new_tokens` has it price a batch job too, in the fields that
    begin with `job_`. Those that are left out are 1 row, and 100 tokens of each kind.
    """
    job = _job(rows=rows, prompt_tokens=prompt_tokens, new_tokens=new_tokens)
    location, settings = parse_options(source, options)
    location, settings = with_compression(location, settings, may_write=False)
    found = estimate(location, settings, job)
    allocation = found.allocation
    per_token = found.per_token
    first = found.first_pass
    tokens = found.tokens_per_pass
    on_host, on_device = _resident_bytes(allocation)
    first_reading_seconds = first.total / found.link_bytes_per_second
    planned = Plan(
        source=str(location),
        model_class=found.model_class,
        device=str(settings.device),
        dtype=dtype_name(found.dtype),
        model_bytes=found.model_bytes,
        least_host_memory=found.least.host,
        least_device_memory=found.least.device or 0,
        host_bytes=allocation.total.host,
        device_bytes=allocation.total.device or 0,
        kept_on_device=on_device,
        kept_on_host=on_host,
        kept_on_disk=first.cached_bytes,
        bytes_per_token=round((per_token.network_bytes + per_token.local_bytes) / tokens),
        network_bytes_per_token=round(per_token.network_bytes / tokens),
        first_token_network_bytes=first.network_bytes + first.cached_bytes,
        requests_per_token=round((per_token.network_requests + per_token.local_requests) / tokens),
        tokens_per_pass=tokens,
        link_bytes_per_second=found.link_bytes_per_second,
        seconds_per_token=found.seconds_per_token,
        first_token_seconds=max(found.seconds_per_token * tokens, first_reading_seconds),
        bottleneck=found.bottleneck,
        advice=advise(found),
    )
    return _with_job(planned, job, found.job) if job and found.job else planned


def _job(**sizes: object) -> Job | None:
    """The job that these arguments describe, or None if none is given."""
    given = {}
    for name, size in sizes.items():
        if size is None:
            continue
        if isinstance(size, bool) or not isinstance(size, Integral) or not 0 < int(size) <= _MOST:
            raise OptionError(f"{name}={size!r} must be a whole number from 1 to {_MOST:,}.")
        given[name] = int(size)
    return _DEFAULT_JOB._replace(**given) if given else None


def _with_job(planned: Plan, job: Job, price: JobPrice) -> Plan:
    return replace(
        planned,
        rows=job.rows,
        prompt_tokens=job.prompt_tokens,
        new_tokens=job.new_tokens,
        job_rows_at_once=price.rows_at_once,
        job_passes=price.passes,
        job_bytes_read=price.bytes_read,
        job_network_bytes=price.network_bytes,
        job_seconds=price.seconds,
        job_tokens_per_second=job.rows * job.new_tokens / price.seconds,
        job_bottleneck=price.bottleneck,
    )


def _resident_bytes(allocation: Allocation) -> tuple[int, int]:
    """How much of the stored checkpoint stays on the host, and how much on the device."""
    on_host = stored_size(allocation.host.resident)
    on_host += allocation.host_experts.slots * allocation.host_experts.slot_size
    on_device = allocation.device_experts.slots * allocation.device_experts.slot_size
    converted = stored_size(allocation.converted)
    if allocation.device:
        on_device += converted + stored_size(allocation.device.resident)
    else:
        on_host += converted
    return on_host, on_device


def _rate(per_second: float) -> str:
    return f"{per_second:.2g}" if per_second < 10 else f"{per_second:,.0f}"


def _duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2g} s"
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} minutes"
    return f"{seconds / 3600:.1f} hours"
