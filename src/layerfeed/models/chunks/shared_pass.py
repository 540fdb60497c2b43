"""Several calls of a model in one pass, of which later ones attend to the tokens of earlier ones.

Each call has a thread, so the scheduler shares every read among them. A call waits in each layer
until the calls that it depends on have cached their keys and values there.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from transformers import Cache

from layerfeed.models.chunks.used_keys import UsedKeys
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.weights.autograd import as_autocast_is_now
from layerfeed.weights.compat import free_activations

Result = TypeVar("Result")
Update = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
MOST_CALLS = 256


class SkippedError(Exception):
    """A call could not go on, since one that it depends on has failed."""


class CallCache(Cache):
    """What the model takes for its cache in one call. `update` does the work.

    `layers` are needed only for recurrent states, which a model reads and writes there.
    """

    def __init__(self, update: Update, length: int, layers: Sequence[Any] = ()) -> None:
        super().__init__(layers=list(layers))
        self._update = update
        self._length = length

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return self._update(key_states, value_states, layer_idx)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length


class SharedPass(Generic[Result]):
    """One pass of `count` calls, which are known by their numbers."""

    def __init__(self, model: StreamedModel, count: int) -> None:
        self._model = model
        self._runtime = runtime_of(model)
        self._scheduler = self._runtime.pipeline.scheduler
        self.used_keys = [UsedKeys() for _ in range(count)]
        self._layers_done = [0] * count
        self._outcomes: dict[int, Result | BaseException] = {}
        self._cancelled = threading.Event()

    def run(
        self, call: Callable[[int], Result], inputs: Sequence[Mapping[str, Any]]
    ) -> list[Result | BaseException]:
        """Run every call, and return what each gave or raised. The first runs on this thread."""
        count = len(inputs)
        try:
            with self._runtime.turn(), self._runtime.one_pass(self._model, inputs[0]):
                for number in range(1, count):
                    self._start(call, number, inputs[number])
                self._attempt(call, 0)
                self._scheduler.wait_until(lambda: len(self._outcomes) == count)
                if all(isinstance(each, BaseException) for each in self._outcomes.values()):
                    raise SkippedError  # So that it does not count as a pass.
        except SkippedError:
            pass
        finally:
            self._cancelled.set()
        return [self._outcomes.pop(number) for number in range(count)]

    @contextlib.contextmanager
    def layer(self, number: int, after: Iterable[int]) -> Iterator[None]:
        """Around a call's use of one layer's cache, which must follow that of the calls `after`."""
        done = self._layers_done[number]
        for earlier in after:
            self._wait_for_layers(earlier, done + 1)
            if isinstance(self._outcomes.get(earlier), BaseException):
                raise SkippedError
        yield
        self._layers_done[number] = done + 1

    def keep_in_step(self, number: int) -> None:
        """Wait until no call has yet to use the cache of a layer that this one has used."""
        for other in range(len(self._layers_done)):
            self._wait_for_layers(other, self._layers_done[number])

    def wait_for(self, other: int, has_arrived: Callable[[], bool]) -> None:
        """Wait until another call has arrived somewhere, or has ended."""
        self._scheduler.wait_until(lambda: has_arrived() or other in self._outcomes)

    def _wait_for_layers(self, other: int, count: int) -> None:
        if self._layers_done[other] < count:
            self.wait_for(other, lambda: self._layers_done[other] >= count)

    def _start(self, call: Callable[[int], Result], number: int, inputs: Mapping[str, Any]) -> None:
        """Start a call's thread, and wait until it is in line, so that calls keep their order."""
        modes = _modes_of_this_thread(self._model.device)
        thread = threading.Thread(
            target=self._join_in, args=(call, number, inputs, modes), name="layerfeed-call"
        )
        thread.daemon = True
        thread.start()
        while thread.is_alive() and not self._scheduler.knows(thread.ident):
            time.sleep(0.0002)

    def _join_in(
        self,
        call: Callable[[int], Result],
        number: int,
        inputs: Mapping[str, Any],
        modes: Callable[[], AbstractContextManager[None]],
    ) -> None:
        try:
            with modes(), self._runtime.turn() as request:
                request.cancelled = self._cancelled
                request.is_micro_batch = request.skips_gate = True
                with self._runtime.one_pass(self._model, inputs):
                    self._attempt(call, number)
                    if isinstance(self._outcomes[number], BaseException):
                        raise SkippedError
        except BaseException as error:
            self._outcomes.setdefault(number, error)

    def _attempt(self, call: Callable[[int], Result], number: int) -> None:
        request = self._scheduler.running()
        assert request
        request.before_parking = self.used_keys[number].free
        try:
            self._outcomes[number] = call(number)
        except Exception as error:
            if not self._scheduler.running():  # It was cancelled, or the model was closed.
                raise
            free_activations(error)  # Before the next call has its turn.
            self._outcomes[number] = error
        finally:
            request.before_parking = None


def _modes_of_this_thread(device: torch.device) -> Callable[[], AbstractContextManager[None]]:
    """A context in which another thread computes as this one does."""
    is_inference = torch.is_inference_mode_enabled()
    autocast = as_autocast_is_now(device)
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(autocast())
            if stream:
                stack.enter_context(torch.cuda.stream(stream))
            yield

    return modes
