"""Everything that an open model holds beside its modules."""

import contextlib
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch

from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.models.loading.fingerprint import Fingerprint
from layerfeed.models.loading.tokenizer import load_preprocessor
from layerfeed.models.running.attention import fused_attention
from layerfeed.models.running.extensions import explain_missing_address
from layerfeed.models.running.module_state import ModuleState
from layerfeed.models.settings import Settings
from layerfeed.pipeline.scheduler import Request
from layerfeed.weights import compat
from layerfeed.weights.gradients import refuse_transforms
from layerfeed.weights.provider import WeightProvider

if TYPE_CHECKING:
    from layerfeed.models.speculation.speculator import Speculator


class Runtime:
    """What layerfeed's own code uses to drive a model. `runtime_of(model)` finds it.

    Users see only the `Feed` in front of it. Garbage collection and interpreter exit close it.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        provider: WeightProvider,
        side_files: SideFiles,
        fingerprint: Fingerprint,
        speculator: "Speculator | None",
        settings: Settings,
    ) -> None:
        self.provider = provider
        self.pipeline = provider.pipeline
        self.side_files = side_files
        self.fingerprint = fingerprint
        self.speculator = speculator
        self.settings = settings
        self.module_state = ModuleState(model)
        self.pipeline.lifecycle.swap_between_turns(self.module_state)
        self._model = model
        self._generations = 0
        self._preprocessors: dict[str, Any] = {}
        self._finalizer = weakref.finalize(self, _release, provider, side_files)

    def turn(self) -> AbstractContextManager[Request]:
        """Wait until this thread may use the model. Turns can be nested."""
        return self.pipeline.lifecycle.turn()

    @contextlib.contextmanager
    def one_pass(
        self, module: torch.nn.Module, inputs: Mapping[str, Any], *, gradients: bool = False
    ) -> Iterator[None]:
        """One trip through the weights, for a call of the model or a part. It needs the turn.

        autograd is off in it, unless `gradients` may be wanted.
        """
        settings = self.settings
        attention: AbstractContextManager[object] = contextlib.nullcontext()
        if not settings.exact:
            attention = fused_attention(settings.device, inputs)
        try:
            with (
                self.pipeline.lifecycle.one_pass(id(module), whole=module is self._model),
                torch.set_grad_enabled(gradients),
                # Below the dispatcher a linear layer is not known as one, and loses its own kernel.
                compat.subclasses_on(),
                attention,
            ):
                yield
        except RuntimeError as error:
            refuse_transforms()
            explain_missing_address(error)
            raise
        finally:
            self._close_progress_bar()
        if settings.profile:
            print(f"layerfeed: {self.pipeline.metrics.stats()}", file=sys.stderr)

    @contextlib.contextmanager
    def generation(self) -> Iterator[None]:
        """A series of passes that share one request and one progress bar."""
        with self.turn():
            self._generations += 1
            try:
                yield
            finally:
                self._generations -= 1
                self._close_progress_bar()

    def preprocessor(self, kind: str) -> Any:
        """The "tokenizer" or the "processor", loaded on first use."""
        if kind not in self._preprocessors:
            self.pipeline.lifecycle.check_usable()
            trusts = self.settings.trust_remote_code
            self._preprocessors[kind] = load_preprocessor(kind, self.side_files, trusts)
        return self._preprocessors[kind]

    def close(self) -> None:
        self._finalizer()

    def _close_progress_bar(self) -> None:
        if not self._generations:
            self.pipeline.metrics.progress.close()


def _release(provider: WeightProvider, side_files: SideFiles) -> None:
    """Neither argument may hold the model, or it would never be collected."""
    side_files.remove()
    provider.close()
