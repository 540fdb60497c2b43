"""Sizes: rounding them up, and writing them as people do."""

import re
from fractions import Fraction

from layerfeed.common.errors import OptionError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def parse_size(value: object, option: str) -> int:
    """Bytes in a number or in text such as "4GB" (decimal) or "512 MiB" (binary)."""
    if isinstance(value, str):
        if match := _SIZE.fullmatch(" ".join(value.split())):
            number, prefix, binary = match.groups()
            power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
            return int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif not isinstance(value, bool):
        try:
            size: int = int(value)  # type: ignore[call-overload]
            if size >= 0:
                return size
        except (TypeError, ValueError, OverflowError):
            pass
    raise OptionError(
        f'{option}={value!r} is not a size. Give bytes, or text such as "4GB" or "512 MiB".'
    )


def format_size(size: float) -> str:
    """A number of bytes for people to read, with three digits and a decimal unit."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"
