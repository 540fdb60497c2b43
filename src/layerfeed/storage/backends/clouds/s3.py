"""S3 and compatible servers. botocore signs, and our client moves the bytes."""

import builtins
import contextlib
import logging
import time
from dataclasses import replace
from typing import Any, NamedTuple

from layerfeed.common.errors import (
    ChangedError,
    DeniedError,
    DeniedOrMissingError,
    LayerfeedError,
    MissingFileError,
    TransientError,
)
from layerfeed.storage.backends.clouds.s3_api import S3Api, split_url
from layerfeed.storage.heartbeat import report_progress
from layerfeed.storage.network.client import HttpClient
from layerfeed.storage.network.replies import Range, Reply, version_of
from layerfeed.storage.protocol import FileInfo, check_range

log = logging.getLogger("layerfeed")

_URL_SECONDS = 3600
# A URL lapses with its credentials. botocore renews temporary ones ten minutes before they lapse,
# and the session of an S3 Express bucket 45 seconds before.
_RESIGN_SECONDS = 300
_RESIGN_EXPRESS_SECONDS = 30
_PIECE_BYTES = 1 << 20
_REFUSALS = (301, 302, 303, 307, 308, 400, 401, 403)
_NEED_HEADERS = ("requester_pays", "s3_additional_kwargs")


class _Link(NamedTuple):
    """Where a file is read from, and the version by which that server knows it."""

    url: str
    version: str
    signed_at: float


class S3Store:
    """Reads by presigned URLs, or through botocore where those cannot work, which is slower."""

    def __init__(self, url: str, **options: Any) -> None:
        bucket, self._prefix = split_url(url)
        self._api = S3Api(bucket, options)
        self._proxies = options.get("config_kwargs", {}).get("proxies")
        self._client: HttpClient | None = None
        self._links: dict[FileInfo, _Link] = {}
        self._presign = True
        for name in filter(options.get, _NEED_HEADERS):
            self._stop_presigning(f"a presigned URL cannot carry {name}")

    async def list(self) -> builtins.list[str]:
        return await self._list(Prefix=self._prefix)

    async def list_folder(self, folder: str) -> builtins.list[str]:
        return await self._list(Prefix=self._prefix + (folder and f"{folder}/"), Delimiter="/")

    async def stat(self, name: str) -> FileInfo:
        try:
            head = await self._api.call("head_object", Key=self._prefix + name)
        except (MissingFileError, DeniedError) as error:
            # A reply to HEAD has no body to tell a missing bucket from a missing key.
            with contextlib.suppress(DeniedError):
                await self._api.call("list_objects_v2", Prefix=self._prefix, MaxKeys=1)
            if isinstance(error, DeniedError):  # Even a server that lists may deny what it lacks.
                raise DeniedOrMissingError(error) from None
            raise
        version = version_of(head["ResponseMetadata"]["HTTPHeaders"])
        return FileInfo(name, head["ContentLength"], version)

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        check_range(file, offset, buffer)
        if not buffer:
            return
        key = self._prefix + file.name
        wanted = Range(self._api.where(key), offset, buffer, file.size, file.version)
        if not self._presign:
            try:
                await self._read_through_botocore(key, wanted)
            except DeniedError:
                await self._api.find_credentials_again()
                await self._read_through_botocore(key, wanted)
        elif refusal := await self._read_presigned(file, wanted):
            await self._read_through_botocore(key, wanted)
            self._stop_presigning(f"the server refuses presigned URLs (HTTP {refusal.status})")

    async def aclose(self) -> None:
        if self._client:
            self._client.close()
        await self._api.aclose()

    async def _list(self, **arguments: str) -> builtins.list[str]:
        names: builtins.list[str] = []
        while True:
            listing = await self._api.call("list_objects_v2", **arguments)
            report_progress(0)
            keys = (item["Key"] for item in listing.get("Contents", ()))
            names += [key.removeprefix(self._prefix) for key in keys if not key.endswith("/")]
            if not listing.get("IsTruncated"):
                return names
            arguments["ContinuationToken"] = listing["NextContinuationToken"]

    async def _read_presigned(self, file: FileInfo, wanted: Range) -> Reply | None:
        """Read with our own client. Return the last refusal if the server refuses every URL.

        After a refusal it signs again, and after a second it looks for new credentials.
        """
        for refusals in range(3):
            if refusals == 2:
                await self._api.find_credentials_again()
            link = await self._link_to(file, renew=refusals > 0)
            reply = await self._get(link.url, replace(wanted, version=link.version))
            if reply.location:
                reply = await self._read_elsewhere(file, reply.location, wanted)
            if reply.ok:
                return None
            if reply.status not in _REFUSALS:
                raise reply.error(wanted.where)
            if b"RequestTimeout" in reply.body:
                raise TransientError(f"{wanted.where}: RequestTimeout")
        return reply

    async def _read_elsewhere(self, file: FileInfo, url: str, wanted: Range) -> Reply:
        """Follow a redirect to another server, such as a CDN, and send later reads there too.

        That server has ETags of its own, so the bucket is asked whether the file has changed.
        """
        # One byte, and not the range: what is read of a range counts as final.
        first_byte = Range(wanted.where, 0, memoryview(bytearray(1)), file.size, None)
        reply = await self._get(url, first_byte)
        if not reply.ok:
            return reply
        if await self.stat(file.name) != file:
            raise ChangedError.of(wanted.where)
        link = self._links[file] = _Link(url, version_of(reply.headers), time.time())
        return await self._get(url, replace(wanted, version=link.version))

    async def _get(self, url: str, wanted: Range) -> Reply:
        self._client = self._client or HttpClient(self._api.verify, self._proxies)
        return await self._client.request("GET", url, {}, wanted=wanted, leave_origin=False)

    async def _link_to(self, file: FileInfo, *, renew: bool) -> _Link:
        """A presigned URL for a file. One serves many reads, since signing takes time."""
        link = self._links.get(file)
        lifetime = _RESIGN_EXPRESS_SECONDS if self._api.is_express else _RESIGN_SECONDS
        if renew or not link or time.time() - link.signed_at > lifetime:
            url = await self._api.presign(self._prefix + file.name, _URL_SECONDS)
            link = self._links[file] = _Link(url, file.version, time.time())
        return link

    async def _read_through_botocore(self, key: str, wanted: Range) -> None:
        response = await self._api.call("get_object", Key=key, Range=wanted.header)
        about = response["ResponseMetadata"]
        filled = 0
        try:
            wanted.check(about["HTTPStatusCode"], about["HTTPHeaders"])
            while missing := len(wanted.buffer) - filled:
                piece = await response["Body"].read(min(missing, _PIECE_BYTES))
                if not piece:
                    raise TransientError(f"{wanted.where}: the connection was cut mid-body")
                wanted.buffer[filled : filled + len(piece)] = piece
                filled += len(piece)
                report_progress(filled)
        except LayerfeedError:
            raise
        except Exception as error:  # botocore passes on aiohttp's many errors as they are.
            raise TransientError(f"{wanted.where}: {type(error).__name__}") from None
        finally:
            response["Body"].close()

    def _stop_presigning(self, reason: str) -> None:
        if self._presign:
            self._presign = False
            where = self._api.where(self._prefix)
            log.warning("%s is read through botocore, which is slower, because %s.", where, reason)
