"""What a deep copy of a streamed layer gets in place of our hooks.

The copy has weights of its own, so it must not wait for the original's, nor keep them alive.
"""

import copy
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def _do_nothing(*_: object) -> None:
    pass


class UnlessCopied:
    """Calls `streaming`. Its deep copy is that of `plain`, which may be bound to the layer."""

    def __init__(self, streaming: Function, plain: Function = _do_nothing) -> None:
        self._streaming = streaming
        self._plain = plain

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._streaming(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Function:
        return copy.deepcopy(self._plain, memo)
