"""Checks of the kinds of argument that several functions take."""

import os

from layerfeed.common.errors import OptionError


def check_flag(name: str, value: object) -> None:
    """Raise unless the value is true, false or None. The text "false" would pass for true."""
    if value not in (True, False, None):
        raise OptionError(f"{name}={value!r} must be True or False.")


def check_path(name: str, value: object, wanted: str = "a path or a URL") -> None:
    """Raise unless the value is text or a path. `wanted` says what the user may give."""
    if not isinstance(value, str | os.PathLike):
        raise OptionError(f"{name} is a {type(value).__name__}. Give {wanted}.")
