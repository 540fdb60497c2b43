"""`layerfeed.finetune` as users call it, with its steps watched."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.finetuning.recorder import Record, Recorder
from benchmarks.finetuning.workload import (
    ALPHA,
    LEARNING_RATE,
    RANK,
    SEED,
    TARGETS,
    Workload,
    step_targets,
)


def finetune(workload: Workload, source: str, budget: str, rows_at_once: int | None) -> Record:
    """`rows_at_once` forces the size of a micro-batch, which otherwise follows from the memory."""
    import layerfeed
    from layerfeed.training.step.backprop import Backprop
    from layerfeed.training.step.micro_batch import MicroBatchRun

    models = []
    micro_batches = []
    recorder = Recorder(lambda: models[0].feed.stats().bytes_read)
    construct, accumulate, train = Backprop.__init__, Backprop.accumulate, MicroBatchRun.train

    def watched_init(self: Backprop, model: Any, **options: Any) -> None:
        construct(self, model, **options)
        models.append(model)
        if rows_at_once:
            self.tokens_at_once = rows_at_once * len(workload["rows"][0])

    def watched_accumulate(self: Backprop, rows: Sequence[Any], **options: Any) -> float:
        if sorted(row.ids.tolist() for row in rows) != sorted(workload["rows"]):
            raise RuntimeError("This step has other tokens than the peers are given.")
        recorder.start()
        micro_batches.append(0)
        loss = accumulate(self, rows, **options)
        recorder.add_loss(loss / step_targets(workload))
        return loss

    def counted_train(*arguments: Any) -> Any:
        micro_batches[-1] += 1
        return train(*arguments)

    MicroBatchRun.train = counted_train
    Backprop.__init__ = watched_init
    Backprop.accumulate = watched_accumulate
    harness.empty_page_cache(workload["folder"])  # Once is enough, since it reads with O_DIRECT.
    with tempfile.TemporaryDirectory(dir=harness.WORK) as work:
        data = Path(work, "rows.jsonl")
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in workload["texts"]))
        layerfeed.finetune(
            source,
            data,
            Path(work, "adapter"),
            rank=RANK,
            alpha=ALPHA,
            target_modules=TARGETS,
            learning_rate=LEARNING_RATE,
            epochs=workload["steps"],
            rows_per_step=len(workload["rows"]),
            seed=SEED,
            device="cpu",
            host_memory=budget,
        )
    if rows_at_once and set(micro_batches) != {len(workload["rows"]) // rows_at_once}:
        raise RuntimeError(f"The size was not forced: the steps had {micro_batches} micro-batches.")
    record = recorder.record(workload["steps"])
    record["micro_batches"] = micro_batches
    return record
