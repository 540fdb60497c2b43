"""`model.feed`."""

import os
import weakref
from pathlib import Path
from typing import Any, Self

from transformers import AutoProcessor, AutoTokenizer

from layerfeed._errors import CheckpointError, LayerfeedError, OptionError
from layerfeed.models.call_state import CallState
from layerfeed.models.fingerprint import Fingerprint
from layerfeed.models.side_files import SideFiles
from layerfeed.models.supply import Supply
from layerfeed.pipeline.stats import Stats


def _release(supply: Supply, side_files: SideFiles) -> None:
    side_files.remove()
    supply.close()


class Feed:
    """What streams a model's weights. Garbage collection and interpreter exit close it too."""

    def __init__(
        self,
        supply: Supply,
        side_files: SideFiles,
        call_state: CallState,
        fingerprint: Fingerprint,
        *,
        trust_remote_code: bool,
        profile: bool,
    ) -> None:
        self._pipeline = supply.pipeline
        self._side_files, self._call_state, self._fingerprint = side_files, call_state, fingerprint
        self._trust_remote_code = trust_remote_code
        self._profile = profile
        self._generating = 0
        self._preprocessors: dict[str, Any] = {}
        self._finalizer = weakref.finalize(self, _release, supply, side_files)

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
            self._preprocessors[kind] = self._load(kind)
        return self._preprocessors[kind]

    def _load(self, kind: str) -> Any:
        files, label = self._side_files, self._pipeline.loop.label
        files.fetch_for_tokenizer()
        present = {path.name for path in files.folder.iterdir() if path.suffix != ".py"}
        files.refuse_impostors()
        if not present - {"config.json", "generation_config.json"}:
            raise CheckpointError(
                f"{label} has no {kind} files. Put them beside the weights, or in Python assign "
                f"one to model.{kind}."
            )
        if self._trust_remote_code:
            files.fetch_tokenizer_code()
        loader = AutoTokenizer if kind == "tokenizer" else AutoProcessor
        try:
            loaded = loader.from_pretrained(files.folder, trust_remote_code=self._trust_remote_code)
        except LayerfeedError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"transformers cannot load the {kind} of {label}: {error} "
                f"{' '.join(files.impostors)}"
                f"Load one from elsewhere, and assign it to model.{kind}."
            ) from error
        if kind == "tokenizer":
            loaded.name_or_path = label
        return loaded
