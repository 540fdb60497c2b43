"""Real tensors for the C++ extensions that some models call on a GPU.

Such a kernel takes a tensor's address without going through torch's dispatcher or Python, and a
streamed weight has none. Triton and ctypes ask Python for it, which `Streamed.data_ptr` answers.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from layerfeed.common.errors import LayerfeedError
from layerfeed.common.nested import map_leaves
from layerfeed.models.compat import EXTENSION_ENTRY_POINTS
from layerfeed.weights.compat import is_missing_address
from layerfeed.weights.streamed import Streamed

_IS_WRAPPED = "_layerfeed_copies_weights"


def copy_weights_for_extensions(model: torch.nn.Module) -> None:
    """Wrap the functions that lead to them, in the model's own source files.

    Other models see no difference.
    """
    for source in {type(module).__module__ for module in model.modules()} & sys.modules.keys():
        names = vars(sys.modules[source])
        for name in EXTENSION_ENTRY_POINTS:
            function = names.get(name)
            if callable(function) and not hasattr(function, _IS_WRAPPED):
                names[name] = _with_real_weights(function)


def explain_missing_address(error: RuntimeError) -> None:
    """Raise a clearer error, if this one came from an extension that was given a weight."""
    if is_missing_address(error):
        raise LayerfeedError(
            "The model hands a weight straight to a C++ extension, which cannot be streamed. "
            "Uninstall that extension so that the model uses torch's own operations, or give it "
            "the weight's `.clone()`."
        ) from error


def _with_real_weights(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())  # transformers may have made it a module.
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves((args, kwargs), Streamed, Streamed.clone)
        return function(*args, **kwargs)

    setattr(call, _IS_WRAPPED, True)
    return call
