"""A cloud whose fsspec package finds the credentials and lists, while our client reads."""

import abc
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from layerfeed.common.errors import DeniedError, DeniedOrMissingError
from layerfeed.storage.backends.fsspec import FsspecStore, Session
from layerfeed.storage.network.client import HttpClient
from layerfeed.storage.network.replies import Range, Reply
from layerfeed.storage.protocol import FileInfo, check_range

log = logging.getLogger("layerfeed")

T = TypeVar("T")
_RESIGN_SECONDS = 120  # Both clouds' libraries renew a token five minutes before it lapses.


@dataclass(frozen=True)
class Signed:
    """An object's URL, and the headers that go with it. One of the two holds the credentials."""

    url: str
    headers: dict[str, str]


class NeedsPackageError(Exception):
    """Our client cannot make a request, but the package may. The text says why."""


class SignedStore(FsspecStore, abc.ABC):
    """Reads a range with one request, which names the version. Failing that, it uses fsspec."""

    PACKAGE: ClassVar[str]
    REFUSALS: ClassVar[tuple[int, ...]]
    """The statuses after which the package is tried."""
    CURE: ClassVar[str]
    """What to do when access is denied."""

    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(url, **options)
        self._client = HttpClient()
        self._signed: dict[str, tuple[Signed, float]] = {}
        self._is_direct = True

    @abc.abstractmethod
    def _sign(self, files: Any, path: str) -> Signed:
        """Get credentials for an object from the package's file system. It may block."""

    @abc.abstractmethod
    async def _stat_directly(self, name: str) -> FileInfo: ...

    @abc.abstractmethod
    async def _read_directly(self, file: FileInfo, wanted: Range) -> None: ...

    async def stat(self, name: str) -> FileInfo:
        by_package = super().stat
        return await self._try_both(
            name, lambda: self._stat_directly(name), lambda: by_package(name)
        )

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        check_range(file, offset, buffer)
        if buffer:
            wanted = Range(self._where(file.name), offset, buffer, file.size, None)
            by_package = super().read_into
            await self._try_both(
                file.name,
                lambda: self._read_directly(file, wanted),
                lambda: by_package(file, offset, buffer),
            )

    async def aclose(self) -> None:
        self._client.close()
        await super().aclose()

    async def _request(self, name: str, send: Callable[[Signed], Awaitable[Reply]]) -> Reply:
        """Make a request about an object. If it is denied, sign afresh and make it once more."""
        for renew in (False, True):
            signed, signed_at = self._signed.get(name, (None, 0.0))
            if renew or not signed or time.time() - signed_at > _RESIGN_SECONDS:
                signed = await self._run(name, lambda session: self._sign_in(session, name))
                self._signed[name] = signed, time.time()
            reply = await send(signed)
            if reply.status not in (401, 403):
                break
        if reply.status in self.REFUSALS:
            raise NeedsPackageError(f"the server refuses our own requests (HTTP {reply.status})")
        return reply

    def _sign_in(self, session: Session, name: str) -> Signed:
        kinds = type(session.files).__mro__
        if not any(kind.__module__.startswith(f"{self.PACKAGE}.") for kind in kinds):
            raise NeedsPackageError(f"{kinds[0].__name__} is registered in place of {self.PACKAGE}")
        return self._sign(session.files, session.prefix + name)

    async def _try_both(
        self,
        name: str,
        directly: Callable[[], Awaitable[T]],
        by_package: Callable[[], Awaitable[T]],
    ) -> T:
        reason = None
        if self._is_direct:
            try:
                return await directly()
            except NeedsPackageError as error:
                reason = str(error)
        try:
            result = await by_package()
        except DeniedError:
            raise self._denial(name) from None
        if self._is_direct:
            self._is_direct = False
            log.warning(
                "%s is read through fsspec, which is slower, because %s.", self._label, reason
            )
        return result

    def _denial(self, name: str) -> DeniedError:
        """GCS answers 403 for a missing object too, unless the client may list."""
        return DeniedOrMissingError(f"Access to {self._where(name)} is denied. {self.CURE}")

    def _error(self, reply: Reply, name: str) -> Exception:
        return self._denial(name) if reply.status in (401, 403) else reply.error(self._where(name))

    def _where(self, name: str) -> str:
        return f"{self._label}/{name}"
