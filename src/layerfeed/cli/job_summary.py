"""What `layerfeed batch` says at its end, to people and to programs."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from layerfeed.batch.jobs.job import Job
from layerfeed.common.sizes import format_size
from layerfeed.pipeline.stats import Stats


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The first four fields are of the whole job, and the others of this run alone."""

    complete: bool
    rows: int
    saved: int
    failed: int
    done_now: int
    prompt_tokens: int
    new_tokens: int
    resumed_tokens: int
    tokens: int
    tokens_per_second: float
    new_tokens_per_second: float
    passes: int
    bytes_read: int
    seconds: float

    @classmethod
    def of(cls, job: Job, stats: Stats, saved_before: int, seconds: float) -> Self:
        output = job.output
        done = job.meter.done
        return cls(
            complete=job.is_complete,
            rows=len(output.saved),
            saved=output.count,
            failed=output.failures,
            done_now=output.count - saved_before,
            prompt_tokens=done.prompt,
            new_tokens=done.new,
            resumed_tokens=job.meter.resumed,
            tokens=done.total,
            tokens_per_second=done.total / seconds,
            new_tokens_per_second=done.new / seconds,
            passes=stats.passes,
            bytes_read=stats.bytes_read,
            seconds=seconds,
        )

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    def describe_run(self) -> str:
        passes = "1 pass" if self.passes == 1 else f"{self.passes:,} passes"
        sentences = [f"{self.done_now:,} were done now, in {passes} and {self.seconds:.1f} s."]
        if self.tokens:
            sentences.append(
                f"That took {self.prompt_tokens:,} prompt tokens and {self.new_tokens:,} new ones, "
                f"at {_rate(self.tokens_per_second)} tokens/s ({_rate(self.new_tokens_per_second)} "
                f"new), with {format_size(self.bytes_read)} read."
            )
        if self.resumed_tokens:
            sentences.append(f"An earlier run gave {self.resumed_tokens:,} new tokens more.")
        return " ".join(sentences)


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
