"""Private names of other libraries, and what happens when a release no longer has one."""

import functools
import logging
from dataclasses import dataclass
from importlib.metadata import version
from operator import attrgetter
from typing import Any

from layerfeed.common.errors import UnsupportedError

log = logging.getLogger("layerfeed")
_getter = functools.cache(attrgetter)  # Some hooks are looked up for every operation on a weight.


@dataclass(frozen=True)
class Hook:
    """An attribute that `library` does not promise to keep, and the `feature` that needs it.

    It is looked up when it is used, so its absence cannot harm a model that has no use for it.
    `name` may be a dotted path. `feature` starts a sentence, as in "Reading experts by routing".
    """

    library: str
    name: str
    feature: str

    def find(self, owner: object) -> Any:
        """The attribute of `owner`, or None. The caller must not go on without it in silence."""
        try:
            return _getter(self.name)(owner)
        except AttributeError:
            return None

    def require(self, owner: object) -> Any:
        """The attribute of `owner`, for a feature that cannot be right without it."""
        try:
            return _getter(self.name)(owner)
        except AttributeError:
            raise self.error() from None

    def find_or_warn(self, owner: object) -> Any:
        """The attribute of `owner`, for a feature that a model can run without."""
        try:
            return _getter(self.name)(owner)
        except AttributeError:
            self.warn()
            return None

    def error(self) -> UnsupportedError:
        return UnsupportedError(f"{self.feature} cannot work: {self._cause_and_cure()}")

    def warn(self) -> None:
        """Say, once in a process, that the feature is off."""
        warn_once(f"{self.feature} is off: {self._cause_and_cure()}")

    def _cause_and_cure(self) -> str:
        return (
            f"it needs `{self.name}`, which {self.library} {version(self.library)} has removed or "
            f"changed. Upgrade layerfeed, or install an earlier {self.library}."
        )


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s", message)
