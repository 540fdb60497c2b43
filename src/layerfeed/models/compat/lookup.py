"""Finding out what this release of transformers, or a model's source file, has."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import transformers
from transformers import PreTrainedModel

from layerfeed.common.hooks import Hook

Method = Callable[..., Any]
hf_hook = functools.partial(Hook, "transformers")


def find_callable(hook: Hook, owner: object, *args: object, **kwargs: object) -> Method | None:
    """The function with these arguments bound, or None and a notice if it takes them no longer."""
    function = hook.find_or_warn(owner)
    if function is None:
        return None
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        hook.warn()
        return None
    return functools.partial(function, *args, **kwargs)


def release() -> tuple[int, ...]:
    return tuple(map(int, transformers.__version__.split(".")[:2]))


def is_native(kind: type) -> bool:
    """Whether transformers defines the class, and not a repository's or the caller's own code."""
    return kind.__module__.startswith("transformers.")


def source_mentions(model: PreTrainedModel, name: str) -> bool:
    """Whether the decoder's source file has this name in it, which no config would tell."""
    forward = inspect.unwrap(type(model.get_decoder()).forward)
    try:
        return name in inspect.getsource(sys.modules[forward.__module__])
    except (OSError, TypeError):  # A class from a notebook has no file.
        return False
