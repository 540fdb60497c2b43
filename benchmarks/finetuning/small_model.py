"""SmolLM2 over a link and from the local disk, beside its peers. Every run has a new process."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.finetuning import ours, peft_loop, soup
from benchmarks.finetuning.recorder import Record, step_seconds
from benchmarks.finetuning.workload import Workload, from_opticks, step_tokens
from benchmarks.harness import report, run_apart
from benchmarks.shaped_link import ShapedLink

BUDGET = "150MB"
LINK_RATE = 100e6
MOST_READS = 2.1
SHARE_OF_PEFT = 0.85
OURS = f"layerfeed in {BUDGET}"

Sides = dict[str, Callable[[], Record]]


def workload(steps: int, *, tiny: bool) -> Workload:
    if tiny:
        return from_opticks(harness.smollm("135M"), 4, 8, steps)
    return from_opticks(harness.smollm("360M"), 8, 512, steps)


class Comparison:
    """Runs sides, prints each run, and keeps the records. A peer that fails shows its error."""

    def __init__(self, work: Workload, own: Sides, peers: Sides) -> None:
        self.records: dict[str, list[Record]] = {}
        self._work, self._own, self._peers = work, own, peers
        self._model_bytes = Path(work["folder"], "model.safetensors").stat().st_size

    def run(self, rounds: int) -> str:
        """Run every side once, then `OURS` and the fastest peer in turns. Return that peer."""
        model = Path(self._work["folder"]).name
        print(f"\n{model}, {self._model_bytes / 1e6:.0f} MB, {step_tokens(self._work):,} tokens")
        for pair in itertools.zip_longest(self._own, self._peers):
            for name in filter(None, pair):
                self._run_side(name)
        fastest = max(self._peers.keys() & self.records.keys(), key=self.speed)
        for _ in range(rounds - 1):
            self._run_side(OURS)
            self._run_side(fastest)
        print()
        return fastest

    def speed(self, name: str) -> float:
        """Tokens a second, without the first steps."""
        seconds = [each for record in self.records[name] for each in step_seconds(record)[1:]]
        return step_tokens(self._work) / statistics.median(seconds)

    def peak(self, name: str) -> int:
        return max(record["peak"] for record in self.records[name])

    def reads(self, record: Record) -> list[float]:
        return [count / self._model_bytes for count in record["bytes_read"]]

    def _run_side(self, name: str) -> None:
        try:
            record = (self._own | self._peers)[name]()
        except SystemExit as failure:
            if name in self._own:
                raise
            report(name, "FAILED")
            print(f"  {str(failure).splitlines()[-1]}", flush=True)
            return
        self.records.setdefault(name, []).append(record)
        seconds = step_seconds(record)
        speed = step_tokens(self._work) / statistics.median(seconds[1:])
        report(name, f"{speed:.1f} tokens/s, peak RSS {record['peak'] / 1e9:.2f} GB")
        report("  seconds of each step", _listed(seconds, 1))
        report("  losses", _listed(record["losses"], 4))
        if "micro_batches" in record:
            report("  micro-batches", _listed(record["micro_batches"], 0))
        if any(record["bytes_read"]):
            report(
                "  reads of the model, the first with opening it", _listed(self.reads(record), 2)
            )


def _listed(values: Sequence[float], decimals: int) -> str:
    return ", ".join(f"{value:.{decimals}f}" for value in values)


def _counted_at(link: ShapedLink, *arguments: object) -> Record:
    """A run of layerfeed, with the bytes that crossed the link in place of its own count."""
    began = time.time()
    record: Record = run_apart(ours.finetune, *arguments)
    bounds = [began, *record["times"][1:]]
    record["bytes_read"] = [link.bytes_between(*step) for step in itertools.pairwise(bounds)]
    return record


def from_link(work: Workload, rounds: int) -> None:
    rows = len(work["rows"])
    with harness.minio() as server:
        url = server.upload(Path(work["folder"]))
        with harness.shaped(server, LINK_RATE) as link:
            own: Sides = {OURS: partial(_counted_at, link, work, url, BUDGET, None)}
            for count in (4, 8):  # By itself it takes one, if there is room.
                if count <= rows:
                    name = f"{OURS}, {count} micro-batch{'es' * (count > 1)}"
                    own[name] = partial(_counted_at, link, work, url, BUDGET, rows // count)
            peers: Sides = {
                _at_once("PEFT in RAM", size): partial(run_apart, peft_loop.in_ram, work, size)
                for size in (1, 2)  # With more it is slower, and takes several gigabytes more.
            }
            comparison = Comparison(work, own, peers)
            fastest = comparison.run(rounds)

    reads = [comparison.reads(record) for name in own for record in comparison.records[name]]
    first = max(each[0] for each in reads)
    later = max(max(each[1:]) for each in reads)
    for name, most in (("the first step", first), ("a later step", later)):
        report(f"most reads in {name}", f"{most:.2f}", str(MOST_READS), most <= MOST_READS)
    share = comparison.speed(OURS) / comparison.speed(fastest)
    met = share >= SHARE_OF_PEFT
    report(f"speed against {fastest}", f"{share:.0%}", f"{SHARE_OF_PEFT:.0%}", met)
    leanest = min(peers.keys() & comparison.records.keys(), key=comparison.peak)
    for name in dict.fromkeys([fastest, leanest]):
        share = comparison.peak(OURS) / comparison.peak(name)
        report(f"peak RSS against {name}", f"{share:.0%}", "less", share < 1)


def from_disk(work: Workload, rounds: int) -> None:
    """A peer has its least memory with one row at a time, and its fewest reads with all of them."""
    rows = len(work["rows"])
    own: Sides = {OURS: partial(run_apart, ours.finetune, work, work["folder"], BUDGET, None)}
    offloaded = partial(run_apart, peft_loop.offloaded, work, BUDGET)
    in_soup = partial(run_apart, soup.train, work, python=soup.python())
    peers: Sides = {"PEFT over accelerate": partial(offloaded, rows, False)}
    for size in (1, rows):
        name = _at_once("PEFT's loop on a streamed model", size)
        own[name] = partial(run_apart, peft_loop.streamed, work, BUDGET, size)
        peers[_at_once("PEFT over accelerate, repaired", size)] = partial(offloaded, size, True)
        peers[_at_once(f"Soup {soup.VERSION} in float32", size)] = partial(in_soup, size, False)
        peers[_at_once("Soup patched to bf16", size)] = partial(in_soup, size, True)
    comparison = Comparison(work, own, peers)
    comparison.run(rounds)

    print("layerfeed.finetune against")
    for name in sorted(comparison.records.keys() - {OURS}):
        speed = comparison.speed(OURS) / comparison.speed(name)
        peak = comparison.peak(OURS) / comparison.peak(name)
        report(f"  {name}", f"{speed:.2f}x the speed, {peak:.2f}x the peak RSS")


def _at_once(name: str, rows: int) -> str:
    return f"{name}, {rows} at a time"
