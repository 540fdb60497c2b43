"""`model.feed`: what users see of a model's runtime."""

import os
from pathlib import Path
from typing import Self

from layerfeed.common.errors import OptionError
from layerfeed.models.running.runtime import Runtime
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.pipeline.stats import Stats


class Feed:
    """What streams a model's weights. Garbage collection and interpreter exit close it too."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def stats(self) -> Stats:
        """Totals since the model was opened."""
        return self._runtime.pipeline.metrics.stats()

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the latest reading, decoding, transfer and computing, for ui.perfetto.dev."""
        timeline = self._runtime.pipeline.source.timeline
        try:
            Path(path).expanduser().write_text(timeline.to_json())
        except OSError as error:
            raise OptionError(
                f"Cannot write {path}: {error.strerror}. Give another path."
            ) from None

    def close(self) -> None:
        """Release the threads, sockets and memory. The model cannot run afterwards."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def runtime_of(model: StreamedModel) -> Runtime:
    """The runtime behind `model.feed`. It is not public."""
    return model.feed._runtime
