"""What `model.feed.stats()` returns."""

from dataclasses import dataclass

from layerfeed.common.sizes import format_size

NO_EXPERTS = "off: no experts are read again"


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals since the model was opened. docs/statistics.md defines each field."""

    passes: int
    tokens: int
    bytes_read: int
    bytes_from_cache: int
    requests: int
    retries: int
    read_seconds: float
    stall_seconds: float
    compute_seconds: float
    host_bytes: int
    device_bytes: int
    streamed_bytes: int
    guessing: str = NO_EXPERTS
    guesses: int = 0
    guess_hits: int = 0
    guess_wasted_bytes: int = 0

    @property
    def bottleneck(self) -> str:
        """ "reading" or "compute": the stage that was busy for longer."""
        return "reading" if self.read_seconds > self.compute_seconds else "compute"

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / max(1, self.passes)

    def __str__(self) -> str:
        guesses = ""
        if self.guesses:
            wasted = format_size(self.guess_wasted_bytes)
            guesses = f"{self.guess_hits} of {self.guesses} guesses right ({wasted} wasted), "
        return (
            f"{self.passes} passes, {self.tokens_per_pass:.3g} tokens a pass, "
            f"{format_size(self.bytes_read)} read in "
            f"{self.read_seconds:.2f} s, {self.compute_seconds:.2f} s computing, {guesses}"
            f"{self.stall_seconds:.2f} s waiting for reads: limited by {self.bottleneck}"
        )
