"""A fine-tuning job: its steps in order, from a saved state or the start, to the adapter."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence

import torch

from layerfeed.common.errors import LayerfeedError, NonFiniteError, OptionError, UnreachableError
from layerfeed.training.data.dataset import Dataset
from layerfeed.training.example import Example
from layerfeed.training.interrupts import Interrupts
from layerfeed.training.lora import BaseModel, Lora
from layerfeed.training.optimizer import LossScale, Optimizer
from layerfeed.training.options import Hyperparameters
from layerfeed.training.output import Output
from layerfeed.training.progress import Progress, say
from layerfeed.training.schedule import Schedule
from layerfeed.training.step.backprop import Backprop

log = logging.getLogger("layerfeed")
_EVALUATED_AT_ONCE = 16_384  # The rows' tokens are in memory meanwhile.


class Job:
    """Trains into an output that this run has claimed. `dtype` is that of the model.

    `can_change_dtype` says whether the job would resume with another one.

    The adapter and the optimizer change only in `_update`. At any other time they are those of
    the last finished step, so any thread can save them while the next step runs.
    """

    def __init__(
        self,
        lora: Lora,
        backprop: Backprop,
        output: Output,
        interrupts: Interrupts,
        *,
        data: Dataset,
        held_out: Dataset | None,
        options: Hyperparameters,
        dtype: torch.dtype,
        can_change_dtype: bool,
    ) -> None:
        self._lora = lora
        self._backprop = backprop
        self._output = output
        self._interrupts = interrupts
        self._data = data
        self._held_out = held_out
        self._dtype = dtype
        self._can_change_dtype = can_change_dtype
        self._schedule = Schedule(len(data), options)
        self._optimizer = Optimizer(lora.parameters)
        self._loss_scale = LossScale()
        self._step = 0
        self._saved_step = 0
        self._saved_at = time.monotonic()
        self._can_save = True
        self._lock = threading.Lock()

    @torch.enable_grad()
    def run(self, base: BaseModel, *, save_every: float, shows_progress: bool | None) -> None:
        try:
            self._resume()
            self._interrupts.on_signal = self._save
            with contextlib.closing(self._start_progress(shows_progress)) as progress:
                self._evaluate()
                while self._step < self._schedule.steps:
                    self._take_step(progress)
                    if time.monotonic() - self._saved_at >= save_every:
                        self._save_between_steps()
                    self._evaluate()
            with self._changing():
                self._output.finish(*self._lora.export(base))
                self._can_save = False
        except BaseException:
            self._stop()
            raise
        say(f"The adapter is in {self._output.label}.")

    def _resume(self) -> None:
        state = self._output.latest_state(self._optimizer.shapes())
        if state:
            self._optimizer.restore(state.tensors)
            self._loss_scale = state.loss_scale
            self._step = self._saved_step = state.step
            say(f"Resuming after step {state.step:,} of {self._schedule.steps:,}.")

    def _start_progress(self, choice: bool | None) -> Progress:
        schedule, lengths = self._schedule, self._data.lengths
        epoch, within = divmod(self._step, schedule.steps_per_epoch)
        earlier = range(self._step - within, self._step)
        done = sum(int(lengths[row]) for step in earlier for row in schedule.rows_of(step))
        epochs_left = schedule.steps // schedule.steps_per_epoch - epoch
        tokens_left = epochs_left * sum(map(int, lengths)) - done
        return Progress(choice, step=self._step, steps=schedule.steps, tokens_left=tokens_left)

    def _take_step(self, progress: Progress) -> None:
        progress.begin_step()
        rows = [self._data[number] for number in self._schedule.rows_of(self._step)]
        loss, loss_scale = self._find_gradients(rows)
        self._update(loss_scale)
        self._optimizer.drop_gradients()
        progress.end_step(self._step, loss, sum(len(row.ids) for row in rows))

    def _find_gradients(self, rows: Sequence[Example]) -> tuple[float, LossScale]:
        """Leave the clipped gradients of the mean loss. Return that loss, and the next scale."""
        targets = _count_targets(rows)
        seed = self._schedule.seed_of(self._step)
        is_scaled = self._dtype == torch.float16
        loss_scale = self._loss_scale
        while True:
            scale = loss_scale.value if is_scaled else 1 / targets
            loss = self._backprop.accumulate(rows, scale=scale, seed=seed) / targets
            if not math.isfinite(loss):
                raise self._not_finite(f"The loss of step {self._step + 1:,} is {loss}")
            if not (self._step or self._optimizer.has_gradients):
                raise OptionError(
                    "The loss does not depend on any of the adapted layers. Give other "
                    "target_modules, or leave the option out."
                )
            if self._optimizer.clip(1 / (scale * targets) if is_scaled else 1.0):
                return loss, loss_scale.after_good_step() if is_scaled else loss_scale
            lowered = loss_scale.lowered() if is_scaled else None
            if lowered is None:
                raise self._not_finite(f"The gradients of step {self._step + 1:,} are not finite")
            loss_scale = lowered
            self._optimizer.drop_gradients()
            say(
                f"The gradients of step {self._step + 1:,} overflowed float16. "
                f"It runs again with a loss scale of {loss_scale.value:g}."
            )

    def _update(self, loss_scale: LossScale) -> None:
        with self._changing():
            self._can_save = False  # It stays so if the update fails half way.
            self._optimizer.update(self._schedule.learning_rate_of(self._step))
            self._loss_scale = loss_scale
            self._step += 1
            if not self._optimizer.is_finite:
                raise self._not_finite(f"The weights after step {self._step:,} are not finite")
            self._can_save = True

    def _evaluate(self) -> None:
        """Show the held-out loss, if the job stands at the start or the end of an epoch."""
        data = self._held_out
        epoch, within = divmod(self._step, self._schedule.steps_per_epoch)
        if data is None or within:
            return
        total, targets = 0.0, 0
        for start in range(0, len(data), _EVALUATED_AT_ONCE):
            rows = [data[n] for n in range(start, min(start + _EVALUATED_AT_ONCE, len(data)))]
            total += self._backprop.evaluate(rows)
            targets += _count_targets(rows)
        when = f"after epoch {epoch:,}" if epoch else "before training"
        if not math.isfinite(total):
            raise self._not_finite(f"The held-out loss {when} is {total}")
        say(f"held-out loss {when}: {total / targets:.4f}")

    def _not_finite(self, fault: str) -> NonFiniteError:
        cures = []
        if self._dtype == torch.float16:
            how = "go on" if self._can_change_dtype else "start again in a new output"
            cures.append(f'float16 may be too narrow: {how} with dtype="bfloat16" or "float32".')
        if self._step:
            cures.append("If training diverged, give a lower learning_rate and a new output.")
        if not cures and self._dtype == torch.float32:
            cures.append("Check the model with `layerfeed verify`.")
        if not cures:
            cures.append('Try dtype="float32", and check the model with `layerfeed verify`.')
        return NonFiniteError(f"{fault}. {' '.join(cures)}")

    def _save(self) -> None:
        """Save the last finished step, unless that has been done. Any thread may call it."""
        with self._lock:
            if self._can_save and self._step > self._saved_step:
                self._output.save(self._step, self._loss_scale, self._optimizer.tensors())
                self._saved_step = self._step
            self._saved_at = time.monotonic()

    def _save_between_steps(self) -> None:
        """After the last step there is no need, unless an evaluation delays the adapter."""
        if self._step == self._schedule.steps and self._held_out is None:
            return
        try:
            with self._interrupts.held():
                self._save()
        except UnreachableError as error:
            log.warning("Step %d is not saved, and training goes on. %s", self._step, error)
            self._saved_at = time.monotonic()

    def _stop(self) -> None:
        """Keep what can be kept of a run that ends early, and say how much that is."""
        try:
            with self._interrupts.held(is_ending=True):
                with self._lock:
                    if self._saved_step and not self._output.can_resume_at(self._saved_step):
                        self._saved_step = 0  # So it is saved again, if this run still may.
                self._save()
        except LayerfeedError as error:
            if self._step > self._saved_step:
                log.warning("Step %d could not be saved. %s", self._step, error)
        with self._lock:
            if self._output.is_finished:
                return
            if self._saved_step:
                say(
                    f"Step {self._saved_step:,} of {self._schedule.steps:,} is saved in "
                    f"{self._output.label}. The same command goes on from there."
                )
            else:
                self._output.release()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._interrupts.held(), self._lock:
            yield


def _count_targets(rows: Sequence[Example]) -> int:
    return sum(int(row.is_target.sum()) for row in rows)
