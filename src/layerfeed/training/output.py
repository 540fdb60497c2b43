"""The folder of a job: its record, its saved states and its adapter. docs/formats.md has them."""

import contextlib
import json
import logging
import posixpath
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from layerfeed.checkpoint.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    JOB_RECORD,
)
from layerfeed.common.errors import LayerfeedError, OptionError, StoreError
from layerfeed.storage.destination import Destination
from layerfeed.storage.writing.folder import UNFINISHED_SUFFIX
from layerfeed.training.optimizer import LossScale
from layerfeed.training.tensor_files import TensorFile, write_tensors

log = logging.getLogger("layerfeed")
_FORMAT = "layerfeed-finetune"
_VERSION = 1
_STATE = re.compile(rf"layerfeed-state-(\d+)-\w+\.safetensors({re.escape(UNFINISHED_SUFFIX)})?")
_WHAT_DIFFERS = {
    "model": "another model (its weights, quantization or starting adapter differ)",
    "data": "other data (its rows, their tokens or the files held out of it differ)",
}


def is_job_file(path: str) -> bool:
    """Whether it has the name of a file that a job writes."""
    name = posixpath.basename(path).removesuffix(UNFINISHED_SUFFIX)
    return name in (JOB_RECORD, ADAPTER_CONFIG, ADAPTER_WEIGHTS) or bool(_STATE.fullmatch(name))


class State(NamedTuple):
    """Where a job stands after `step` finished steps. `tensors` reads them as it goes."""

    step: int
    loss_scale: LossScale
    tensors: Iterator[tuple[str, Tensor]]


class Output:
    """It raises at once if the place holds anything but a fine-tuning job.

    A bucket has no locks, and a machine may vanish. So the run that was started last has the job,
    and an earlier one stops when it next would write. Each state has a name of its own and is
    removed only after a later one is whole, so no order of their writes loses the job.
    """

    def __init__(self, dest: Destination) -> None:
        self.label = dest.label
        self._dest = dest
        self._run = secrets.token_hex(4)
        self._job: dict[str, Any] = {}
        self._own_states: set[str] = set()
        self._record = self._look()

    @property
    def is_finished(self) -> bool:
        return ADAPTER_CONFIG in self._dest.sizes

    def check_job(self, items: Mapping[str, Any]) -> None:
        """Raise if the place holds a job in which one of these differs.

        One that has saved nothing counts too: it may be running, with its first write on the way.
        """
        if self._record is None:
            return
        for name, value in items.items():
            saved = self._record["job"].get(name)
            if saved != value:
                cure = "Run the command that began it, or give another output."
                if not self._holds_work():
                    cure += " It has saved nothing, so if it has ended, you can empty the folder."
                what = _difference(name, saved, value)
                raise OptionError(f"{self.label} holds a job with {what}. {cure}")

    def claim(self, job: dict[str, Any]) -> None:
        """Take the job for this run, unless it is finished. That proves that it can write, too."""
        self._job = job
        self._record = self._look()  # Opening the model may have taken hours.
        self.check_job(job)
        if not self.is_finished:
            self._write_record()

    def release(self) -> None:
        """Remove the record if nothing was saved, so that the place is free for another job."""
        with contextlib.suppress(LayerfeedError):  # It would hide why the run ended.
            record = self._look()
            if record and record["run"] == self._run and not (self._states() or self._holds_work()):
                self._dest.remove(JOB_RECORD)

    def can_resume_at(self, step: int) -> bool:
        """Whether the record and the state of that step are there now."""
        self._dest.look()
        return JOB_RECORD in self._dest.sizes and step in self._whole_states().values()

    def latest_state(self, shapes: Mapping[str, tuple[int, ...]]) -> State | None:
        """The last state that is whole. `shapes` has the tensors that it may hold."""
        self._dest.look()
        states = self._whole_states()
        for name in sorted(states, key=states.__getitem__, reverse=True):
            try:
                file = TensorFile(self._dest, name)
                about = json.loads(file.metadata[_FORMAT])
                state = State(about["step"], LossScale(**about["loss_scale"]), file.tensors())
                is_ours = about["job"] == self._job
            except StoreError:
                raise
            except (KeyError, TypeError, ValueError) as error:
                log.warning("Passing over the damaged state %s/%s: %s.", self.label, name, error)
                continue
            values = {key for key in shapes if key.endswith(":value")}
            fits = values <= file.shapes.keys() and file.shapes.items() <= shapes.items()
            if not (is_ours and fits):
                raise OptionError(
                    f"{self.label}/{name} is the state of another job, or of other layers. Use the "
                    "releases of layerfeed and transformers that began it, or give another output."
                )
            self._own_states.add(name)
            return state
        return None

    def save(self, step: int, loss_scale: LossScale, tensors: Mapping[str, Tensor]) -> None:
        self._check_claim()
        name = f"layerfeed-state-{step:06}-{self._run}.safetensors"
        about = {"step": step, "loss_scale": vars(loss_scale), "job": self._job}
        self._own_states.add(name)
        write_tensors(self._dest, name, tensors, {_FORMAT: json.dumps(about)})
        self._remove([old for old, old_step in self._states().items() if old_step < step])

    def finish(self, config: bytes, tensors: Mapping[str, Tensor]) -> None:
        """Write the adapter. Its config comes last, and marks the job as finished."""
        self._check_claim()
        write_tensors(self._dest, ADAPTER_WEIGHTS, tensors, {"format": "pt"})
        self._dest.write(ADAPTER_CONFIG, [config])
        self._dest.look()
        self.remove_states()

    def remove_states(self) -> None:
        self._remove(list(self._states()))

    def _states(self) -> dict[str, int]:
        """The files of states that were last seen, whole or not, with their steps."""
        matches = map(_STATE.fullmatch, self._dest.sizes)
        return {match[0]: int(match[1]) for match in matches if match}

    def _whole_states(self) -> dict[str, int]:
        states = self._states().items()
        return {name: step for name, step in states if not name.endswith(UNFINISHED_SUFFIX)}

    def _holds_work(self) -> bool:
        return bool(self._whole_states()) or ADAPTER_WEIGHTS in self._dest.sizes or self.is_finished

    def _write_record(self) -> None:
        record = {"format": _FORMAT, "version": _VERSION, "run": self._run, "job": self._job}
        self._dest.write(JOB_RECORD, [json.dumps(record, indent=1).encode()])

    def _remove(self, names: list[str]) -> None:
        try:
            if names:
                self._dest.remove(*names)
        except StoreError as error:  # It costs only space.
            log.warning("An old state is left in %s. %s", self.label, error)

    def _check_claim(self) -> None:
        record = self._look()
        if record is None:  # A later run that ended before its first save has removed it.
            self._write_record()
        elif record["run"] != self._run or self.is_finished:
            raise OptionError(
                f"{self.label} was taken over by a later run, so this run stops. Use one output "
                "for one run at a time."
            )

    def _look(self) -> dict[str, Any] | None:
        """List the files, and read the record. None if the place is empty.

        This run's own states, and the one that it resumed, are not foreign.
        """
        self._dest.look()
        names = self._dest.sizes.keys() - {JOB_RECORD + UNFINISHED_SUFFIX}
        if JOB_RECORD in names:
            return self._read_record()
        names -= self._own_states
        if not names:
            return None
        if ADAPTER_CONFIG in names:
            what = "an adapter"
        else:
            what = "a model" if "config.json" in names else f"other files, such as {min(names)}"
        raise OptionError(
            f"{self.label} holds {what}, and nothing is overwritten. Give a new or empty folder."
        )

    def _read_record(self) -> dict[str, Any]:
        where = f"{self.label}/{JOB_RECORD}"
        try:
            record = json.loads(self._dest.read(JOB_RECORD))
        except ValueError:
            record = None
        if isinstance(record, dict) and record.get("format") == _FORMAT:
            if record.get("version") != _VERSION:
                raise OptionError(
                    f"{where} has the version {record.get('version')}, which this release does not "
                    "know. Upgrade layerfeed, or give another output."
                )
            if isinstance(record.get("job"), dict) and "run" in record:
                return record
        raise OptionError(f"{where} is damaged. Restore it, or give another output.")


def _difference(name: str, saved: object, value: object) -> str:
    if name == "rank" and value is None:  # Only a job that goes on from an adapter has none.
        return "no starting adapter, and going on from an adapter is a new job"
    if name == "rank" and saved is None:
        return "a starting adapter, and this one has none"
    return _WHAT_DIFFERS.get(name, f"{name}={saved!r}, and this one has {value!r}")
