"""Where a checkpoint lies, as the user wrote it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from layerfeed.common.errors import OptionError
from layerfeed.storage.urls import join, redact, service_of

SCHEME = r"[a-zA-Z][a-zA-Z0-9+._-]*"


@dataclass(frozen=True)
class Location:
    """Where a checkpoint lies, and what it takes to get in.

    `cache_dir` may be a Hub cache as well as the place of the disk cache. `for_offline_use` has a
    Hub store keep what opening reads, so that the disk cache can hold that too.
    """

    source: str | os.PathLike[str] = field(repr=False)
    revision: str | None = None
    subfolder: str = ""
    token: str | bool | None = field(default=None, repr=False)
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    offline: bool = False
    cache_dir: str | os.PathLike[str] | None = None
    for_offline_use: bool = False

    @classmethod
    def take_from(cls, source: object, options: dict[str, Any]) -> "Location":
        """Build a location from a caller's options, and remove from them those that it used.

        `cache_dir` stays among them, since the disk cache needs it too.
        """
        if not isinstance(source, str | os.PathLike):
            raise OptionError(f"The source is a {type(source).__name__}. Give a path or a URL.")
        storage_options = options.pop("storage_options", None)
        if not isinstance(storage_options, Mapping | None):
            raise OptionError("storage_options must be a dict.")
        cache_dir = options.get("cache_dir")
        if not isinstance(cache_dir, str | os.PathLike | None):
            raise OptionError(f"cache_dir is a {type(cache_dir).__name__}. Give a path.")
        tokens = [options.pop(name, None) for name in ("token", "hf_token", "use_auth_token")]
        return cls(
            source,
            revision=options.pop("revision", None),
            subfolder=os.fspath(options.pop("subfolder", None) or ""),
            token=next((token for token in tokens if token is not None), None),
            storage_options=dict(storage_options or {}),
            offline=options.pop("local_files_only", False),
            cache_dir=cache_dir,
        )

    def beside(self, source: str | os.PathLike[str]) -> "Location":
        """The location of a draft or an adapter, with the credentials of this one.

        The storage options stay behind if they were meant for another service.
        """
        own, other = (_recipient(os.fspath(each)) for each in (self.source, source))
        # The Hub would take the `token` of gcsfs or s3fs for its own. A web address may be the
        # page of a model on the Hub.
        is_shared = own in (None, other) or (other is None and str(own).startswith("http"))
        options = self.storage_options if is_shared else {}
        return replace(self, source=source, revision=None, subfolder="", storage_options=options)

    def __str__(self) -> str:
        return redact(join(os.fspath(self.source), self.subfolder))


def _recipient(source: str) -> str | None:
    """Whom storage options are for: a web host or a service. None for a folder or the Hub."""
    if host := re.match(r"https?://[^/?#]*", source.lower()):
        return host[0]
    is_elsewhere = re.match(rf"(?!hf:|file:){SCHEME}://", source.lower())
    return service_of(source) if is_elsewhere else None
