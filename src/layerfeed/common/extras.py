"""Optional dependencies."""

from importlib import import_module
from typing import Any

from layerfeed.common.errors import UnsupportedError


def import_extra(module: str, package: str, needed_by: str) -> Any:
    """Import an optional module, or raise an error that says which package to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"{needed_by} needs the extra {package}, which does not import ({error}). "
            f"Run: pip install {package}"
        ) from error
