"""Writing to S3 and compatible servers, with the client that reads use.

s3fs's own files cannot go on after a failed request, so the requests of an upload are made here.
"""

import base64
import contextlib
import hashlib
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import fsspec.asyn
from botocore.config import Config

from layerfeed.common.errors import DeniedError, MissingFileError, StoreError, TransientError
from layerfeed.storage.backends.clouds.s3_api import S3Api, split_url
from layerfeed.storage.protocol import FileInfo
from layerfeed.storage.writing.target import Block, Body, RemoteTarget

T = TypeVar("T")
_CLEANUP_SECONDS = 5.0
_UPLOAD_MARK = "layerfeed-upload"
_JOIN_SPEEDUP = 256  # A server joins the blocks far faster than the slowest link carries them.


class S3Target(RemoteTarget):
    """Each request is tried again by itself."""

    def __init__(self, url: str, label: str, options: Mapping[str, Any]) -> None:
        super().__init__(label)
        bucket, self._prefix = split_url(url)
        self._api = S3Api(bucket, _with_plain_checksums(options))
        self._metadata = (options.get("s3_additional_kwargs") or {}).get("Metadata", {})
        self._was_let_in = False

    def list(self, folder: str) -> dict[str, int]:
        prefix = self._key(f"{folder}/" if folder else "")
        sizes: dict[str, int] = {}
        page: dict[str, str] = {}
        while True:
            listing = self._request("list_objects_v2", "", Prefix=prefix, **page)
            for item in listing.get("Contents", ()):
                sizes[item["Key"].removeprefix(prefix)] = item["Size"]
            if not listing.get("IsTruncated"):
                return sizes
            page = {"ContinuationToken": listing["NextContinuationToken"]}

    def stat(self, name: str) -> FileInfo:
        key = self._key(name).rstrip("/")
        if not key:
            raise IsADirectoryError(name)
        try:
            head = self._request("head_object", name, Key=key)
        except DeniedError:
            # Some servers deny a key that is only missing.
            if self._first_key(key) == key:
                raise
        except MissingFileError:
            pass
        else:
            return FileInfo(name, head["ContentLength"], head.get("ETag", ""))
        if self._first_key(f"{key}/"):
            raise IsADirectoryError(name)
        raise FileNotFoundError(name)

    def read(self, name: str, start: int, end: int) -> bytes:
        async def get() -> bytes:
            wanted = f"bytes={start}-{end - 1}"
            reply = await self._api.call("get_object", Key=self._key(name), Range=wanted)
            with contextlib.closing(reply["Body"]):
                if not reply.get("ContentRange", "bytes 0-").startswith(f"bytes {start}-"):
                    raise TransientError("the server sent another range")
                try:
                    return bytes(await reply["Body"].read())
                except Exception as error:  # botocore passes on aiohttp's many errors as they are.
                    raise TransientError(type(error).__name__) from None

        return self._run(name, get, end - start)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(MissingFileError):
                self._request("delete_object", name, Key=self._key(name))

    def close(self) -> None:
        super().close()
        _clean_up(self._api.aclose)

    def _put(self, name: str, data: bytes) -> None:
        self._send("put_object", name, data, Key=self._key(name))

    def _upload(self, name: str, blocks: Iterator[Block]) -> None:
        key = self._key(name)
        mark = uuid.uuid4().hex
        metadata = self._metadata | {_UPLOAD_MARK: mark}
        started = self._request("create_multipart_upload", name, Key=key, Metadata=metadata)
        upload = {"Key": key, "UploadId": started["UploadId"]}
        receipt_fields = ["ETag"]
        if algorithm := started.get("ChecksumAlgorithm"):
            receipt_fields.append(f"Checksum{algorithm}")
        receipts = []
        size = 0
        try:
            for block in blocks:
                number = {"PartNumber": block.number}
                reply = self._send("upload_part", name, block.data, **upload, **number)
                receipt = {field: reply[field] for field in receipt_fields if field in reply}
                receipts.append(number | receipt)
                size += len(block.data)
            self._complete(name, upload | {"MultipartUpload": {"Parts": receipts}}, size, mark)
        except BaseException:
            _clean_up(lambda: self._api.call("abort_multipart_upload", **upload))
            raise

    def _complete(self, name: str, upload: Mapping[str, Any], size: int, mark: str) -> None:
        def complete() -> Awaitable[Any]:
            return self._api.call("complete_multipart_upload", **upload)

        try:
            self._run(name, complete, size // _JOIN_SPEEDUP)
        except MissingFileError:
            # The upload is gone if an earlier try completed it and its answer was lost.
            with contextlib.suppress(MissingFileError):
                head = self._request("head_object", name, Key=upload["Key"])
                stored = {key.lower(): value for key, value in head["Metadata"].items()}
                if stored.get(_UPLOAD_MARK) == mark:
                    return
            raise StoreError(
                f"The server dropped the upload of {name} before its end. Run the same command."
            ) from None

    def _send(self, method: str, name: str, data: bytes, **arguments: Any) -> Any:
        """Make a request with a body."""
        if not self._api.is_express:  # S3 Express takes no MD5.
            digest = hashlib.md5(data, usedforsecurity=False).digest()
            arguments["ContentMD5"] = base64.b64encode(digest).decode()
        return self._run(name, lambda: self._api.call(method, Body=Body(data), **arguments))

    def _request(self, method: str, name: str, **arguments: Any) -> Any:
        return self._run(name, lambda: self._api.call(method, **arguments))

    def _run(self, name: str, start: Callable[[], Awaitable[T]], size: int = 0) -> T:
        """Make a request. If credentials that worked are refused, look for new ones once."""
        what = name or "the listing"
        try:
            result = self._calls.run(what, start, size)
        except DeniedError:
            if not self._was_let_in:
                raise
            self._calls.run("the credentials", self._api.find_credentials_again)
            result = self._calls.run(what, start, size)
        self._was_let_in = True
        return result

    def _first_key(self, prefix: str) -> str | None:
        listing = self._request("list_objects_v2", "", Prefix=prefix, MaxKeys=1)
        return next((item["Key"] for item in listing.get("Contents", ())), None)

    def _key(self, name: str) -> str:
        return self._prefix + name


def _with_plain_checksums(options: Mapping[str, Any]) -> dict[str, Any]:
    """Turn off botocore's own checksums, which GCS, s3.hf.co and older servers refuse.

    Content-MD5 guards each upload in their place.
    """
    config = dict(options.get("config_kwargs") or {})
    for name in ("request_checksum_calculation", "response_checksum_validation"):
        if name in Config.OPTION_DEFAULTS:  # An older botocore has no such checksums.
            config.setdefault(name, "when_required")
    return {**options, "config_kwargs": config}


def _clean_up(start: Callable[[], Awaitable[Any]]) -> None:
    """Make one short try at a call whose failure must not hide the result of the work."""
    with contextlib.suppress(Exception):
        fsspec.asyn.sync(fsspec.asyn.get_loop(), start, timeout=_CLEANUP_SECONDS)
