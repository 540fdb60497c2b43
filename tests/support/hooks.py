"""A release of transformers that has lost one of the private names that we use."""

import contextlib
import functools

import pytest

from layerfeed.common.hooks import Hook, warn_once
from layerfeed.models import compat
from layerfeed.models.running import patches


def hooks_named(name):
    """The hook of this name in `models/compat/`, or all that a group of this name holds."""
    value = getattr(compat, name)
    group = value.values() if isinstance(value, dict) else value
    return [value] if isinstance(value, Hook) else list(group)


@contextlib.contextmanager
def removing_hooks():
    """Gives a function that makes a hook look for another name. The library needs the real one."""
    with pytest.MonkeyPatch.context() as patch:

        def remove(name):
            hook = hooks_named(name)[0]
            patch.setitem(vars(hook), "name", f"{hook.name}_gone")

        # The classes that were made earlier have found their hooks already.
        afresh = functools.cache(patches._streaming_class.__wrapped__)
        patch.setattr(patches, "_streaming_class", afresh)
        warn_once.cache_clear()
        yield remove
    warn_once.cache_clear()


def assert_told_once(caplog):
    (notice,) = [each.getMessage() for each in caplog.records if "is off" in each.getMessage()]
    assert "_gone`" in notice
    assert "Upgrade layerfeed" in notice
