"""`model.feed`."""

import os
import weakref
from pathlib import Path
from typing import Any, Self

from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.common.errors import OptionError
from layerfeed.models.loading.fingerprint import Fingerprint
from layerfeed.models.loading.tokenizer import load_preprocessor
from layerfeed.models.running.module_state import ModuleState
from layerfeed.models.speculation.speculator import Speculation
from layerfeed.pipeline.stats import Stats
from layerfeed.weights.provider import WeightProvider


def _release(provider: WeightProvider, side_files: SideFiles) -> None:
    side_files.remove()
    provider.close()


class Feed:
    """What streams a model's weights. Garbage collection and interpreter exit close it too."""

    def __init__(
        self,
        provider: WeightProvider,
        side_files: SideFiles,
        module_state: ModuleState,
        fingerprint: Fingerprint,
        *,
        trust_remote_code: bool,
        profile: bool,
    ) -> None:
        self._pipeline = provider.pipeline
        self._device, self._exact = provider.device, provider.exact
        self._side_files, self._module_state, self._fingerprint = (
            side_files,
            module_state,
            fingerprint,
        )
        self._trust_remote_code = trust_remote_code
        self._profile = profile
        self._generating = 0
        self._speculation: Speculation | None = None
        self._preprocessors: dict[str, Any] = {}
        self._finalizer = weakref.finalize(self, _release, provider, side_files)

    def stats(self) -> Stats:
        """Totals since the model was opened."""
        return self._pipeline.stats()

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the latest reading, decoding, transfer and computing, for ui.perfetto.dev."""
        try:
            Path(path).expanduser().write_text(self._pipeline.source.timeline.to_json())
        except OSError as error:
            raise OptionError(
                f"Cannot write {path}: {error.strerror}. Give another path."
            ) from None

    def close(self) -> None:
        """Release the threads, sockets and memory. The model cannot run afterwards."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _preprocessor(self, kind: str) -> Any:
        """The tokenizer or the processor, loaded on first use."""
        if kind not in self._preprocessors:
            self._pipeline.loop.check_usable()
            self._preprocessors[kind] = load_preprocessor(
                kind, self._side_files, self._trust_remote_code
            )
        return self._preprocessors[kind]
