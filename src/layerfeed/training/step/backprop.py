"""Running a step's rows forwards and backwards, in micro-batches that share each read."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from layerfeed.common.errors import LayerfeedError
from layerfeed.common.heap import HeapTrimmer
from layerfeed.common.hooks import warn_once
from layerfeed.models.chunks.shared_pass import MOST_CALLS, SharedPass, SkippedError
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.logits import WholeLogitsError, has_plain_head
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.training.example import Example
from layerfeed.training.step.blocks import find_blocks, recomputing
from layerfeed.training.step.micro_batch import MicroBatchRun
from layerfeed.training.step.randomness import RandomState, leaving_no_trace, reseed
from layerfeed.training.step.sizes import MicroBatch, Sizes
from layerfeed.weights.compat import free_activations, is_out_of_memory
from layerfeed.weights.kernels.cpu.threads import dismiss_team

Work = Callable[[MicroBatchRun], Tensor]


class Backprop:
    """Computes for a model that has trainable parameters, in the memory that is free now.

    Make it after the adapter has been added. `reserved` is the bytes that the optimizer and the
    gradients have yet to take on the model's device. `longest_row` is the most tokens that fit,
    and `tokens_at_once` is the most in a micro-batch of several rows.
    """

    def __init__(self, model: StreamedModel, *, reserved: int = 0) -> None:
        self._model = model
        self._device = model.device
        self._pipeline = runtime_of(model).pipeline
        self._blocks = find_blocks(model)
        self._sizes = Sizes.measure(model, reserved)
        self.tokens_at_once = self._sizes.tokens_at_once
        if not has_plain_head(model):
            self._make_logits_whole()
        self.longest_row = self._sizes.longest_row
        self._heap = HeapTrimmer(self._sizes.room.total)
        self._weights_to_come = self._pipeline.unclaimed().host
        self._allowance = 0

    def accumulate(self, rows: Sequence[Example], *, scale: float, seed: int) -> float:
        """Return the sum of the targets' losses, and set `.grad` to `scale` times its gradient.

        `seed` decides the dropout masks, and torch's own generators are left as they were. A loss
        or a gradient that is not finite raises no error here.
        """
        self._model.train()
        with recomputing(self._blocks, self._pipeline, self._device, self._trim_heap):
            return self._run(rows, lambda run: run.train(scale), seed, training=True)

    def evaluate(self, rows: Sequence[Example]) -> float:
        """The sum of the targets' losses, without dropout. It takes any number of rows."""
        self._model.train(False)
        return self._run(rows, MicroBatchRun.evaluate, 0, training=False)

    def _run(self, rows: Sequence[Example], work: Work, seed: int, *, training: bool) -> float:
        """Begin again until the rows get through, in a way that later steps then keep to."""
        while True:
            passes = self._sizes.passes(rows, self.tokens_at_once, training=training)
            if training:
                self._model.zero_grad()
                self._allowance = self._weights_to_come + self._sizes.heap_allowance(passes)
                _warn_of_several(passes)
            seeds = random.Random(seed)
            try:
                # The loss needs a deferred head, which autocast does not allow.
                no_autocast = torch.autocast(self._device.type, enabled=False)
                with leaving_no_trace(self._device), no_autocast:
                    return sum(self._one_pass(batches, work, seeds) for batches in passes)
            except WholeLogitsError:
                self._make_logits_whole()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                free_activations(error)
                if len(passes) == len(rows):
                    raise _too_long(rows) from error
                self._take_less(rows, passes, training=training)
                warn_once("The memory ran out, so the step is run again with fewer rows at once.")

    def _take_less(
        self, rows: Sequence[Example], failed: list[list[MicroBatch]], *, training: bool
    ) -> None:
        """Make the micro-batches smaller, or else let fewer of them share a pass."""
        wide = [batch for batches in failed for batch in batches if len(batch) > 1]
        if wide:
            self.tokens_at_once = max(len(batch) * len(batch[0].ids) for batch in wide) // 2
            return
        while len(self._sizes.passes(rows, self.tokens_at_once, training=training)) <= len(failed):
            self._sizes = self._sizes.scaled(1 / 2)

    def _one_pass(self, batches: list[MicroBatch], work: Work, seeds: random.Random) -> float:
        most_logits = None if self._sizes.has_whole_logits else self._sizes.room.most_logits
        runs = [MicroBatchRun(self._model, rows, most_logits) for rows in batches]
        failures: list[BaseException] = []
        calls = [partial(self._call, run, work, seeds.getrandbits(63), failures) for run in runs]
        shared: SharedPass[Tensor] = SharedPass(self._model, len(runs))
        outcomes = shared.run(lambda number: calls[number](), [run.inputs for run in runs])
        failures += [each for each in outcomes if isinstance(each, BaseException)]
        if failures:
            raise failures[0]
        return sum(each.item() for each in outcomes if isinstance(each, Tensor))

    def _call(
        self, run: MicroBatchRun, work: Work, seed: int, failures: list[BaseException]
    ) -> Tensor:
        """Run a micro-batch on its thread. It ends at its next turn if another has failed."""
        request = self._pipeline.scheduler.running()
        assert request
        state = RandomState(self._device)

        def before_parking() -> None:
            nonlocal state
            state = RandomState(self._device)
            run.activations.leave_device()
            if self._device.type == "cpu":
                dismiss_team()

        def after_parking() -> None:
            if failures:
                raise SkippedError
            state.restore()

        reseed(self._device, seed)
        request.before_parking, request.after_parking = before_parking, after_parking
        try:
            return work(run)
        except BaseException as error:
            failures.append(error)
            raise
        finally:
            request.before_parking = request.after_parking = None

    def _trim_heap(self) -> None:
        if self._device.type == "cpu":
            self._heap.trim_if_over(self._allowance)

    def _make_logits_whole(self) -> None:
        self._sizes = replace(self._sizes, has_whole_logits=True)
        self.tokens_at_once = min(self.tokens_at_once, self._sizes.tokens_at_once)
        warn_once(
            "The loss holds all the logits of a micro-batch, since this model's output is more "
            "than a plain linear layer's. That takes more memory."
        )


def _warn_of_several(passes: list[list[MicroBatch]]) -> None:
    if len(passes) > 1:
        warn_once(
            f"The rows of a step do not all fit in memory, or in {MOST_CALLS} micro-batches, so "
            "some steps read the model more than twice. Fewer rows in a step would avoid that, and "
            "so may a smaller budget for the weights."
        )


def _too_long(rows: Sequence[Example]) -> LayerfeedError:
    longest = max(len(row.ids) for row in rows)
    return LayerfeedError(
        f"The memory ran out on a single row, of up to {longest:,} tokens. Give the weights a "
        "smaller device_memory or host_memory, or shorten the longest rows."
    )
