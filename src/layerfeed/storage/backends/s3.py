"""S3 and compatible servers. s3fs finds credentials and signs; our client moves the bytes."""

import asyncio
import builtins
import os
import time
from typing import Any

import botocore.exceptions as boto
import s3fs

from layerfeed.common.errors import (
    ChangedError,
    DeniedError,
    DeniedOrMissingError,
    LayerfeedError,
    MissingFileError,
    OptionError,
    StoreError,
    ThrottledError,
    TransientError,
)
from layerfeed.storage.network.client import HttpClient, Range, retry_after, version_of
from layerfeed.storage.protocol import FileInfo, check_range
from layerfeed.storage.urls import redact

_URL_SECONDS = 3600
# Temporary credentials are refreshed ten minutes before they lapse, and a URL lapses with them.
_RESIGN_SECONDS = 300
_RECONNECT_SECONDS = 1.0
_PIECE_BYTES = 1 << 20
_REFUSALS = (301, 400, 401, 403)
_BAD_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")


class S3Store:
    """Reads by presigned URLs, or through botocore where those cannot work, which is slower."""

    def __init__(self, url: str, **options: Any) -> None:
        self._bucket, _, prefix = url.partition("://")[2].partition("/")
        prefix = prefix.rstrip("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._options = options
        self._fs: Any = None
        self._s3: Any = None
        self._clients: builtins.list[Any] = []
        self._connected_at = 0.0
        self._connecting = asyncio.Lock()
        self._urls: dict[str, tuple[str, float]] = {}
        # Such requests need headers that a presigned URL does not carry.
        self._presign = not (options.get("requester_pays") or options.get("s3_additional_kwargs"))
        verify = options.get("client_kwargs", {}).get("verify")
        if verify is None:
            verify = os.environ.get("AWS_CA_BUNDLE") or True
        proxies = options.get("config_kwargs", {}).get("proxies")
        self._client = HttpClient(verify, proxies)

    async def list(self) -> builtins.list[str]:
        names: builtins.list[str] = []
        page: dict[str, str] = {}
        while True:
            listing = await self._call("list_objects_v2", "", Prefix=self._prefix, **page)
            keys = (item["Key"] for item in listing.get("Contents", ()))
            names += [key.removeprefix(self._prefix) for key in keys if not key.endswith("/")]
            if not listing.get("IsTruncated"):
                return names
            page = {"ContinuationToken": listing["NextContinuationToken"]}

    async def stat(self, name: str) -> FileInfo:
        try:
            head = await self._call("head_object", name, Key=self._prefix + name)
        except (MissingFileError, DeniedError) as error:
            # A reply to HEAD has no body to tell a missing bucket from a missing key.
            try:
                await self._call("list_objects_v2", "", Prefix=self._prefix, MaxKeys=1)
            except DeniedError:
                if isinstance(error, DeniedError):
                    raise DeniedOrMissingError(error) from None
            raise
        version = version_of(head["ResponseMetadata"]["HTTPHeaders"])
        return FileInfo(name, head["ContentLength"], version)

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        check_range(file, offset, buffer)
        if not buffer:
            return
        wanted = Range(self._where(file.name), offset, buffer, file.size, file.version)
        if self._presign and await self._read_presigned(file, wanted):
            return
        await self._read_through_botocore(file, wanted)
        self._presign = False  # The key is readable, so the bucket refuses presigned URLs.

    async def aclose(self) -> None:
        self._client.close()
        while self._clients:
            await self._clients.pop().close()

    async def _read_presigned(self, file: FileInfo, wanted: Range) -> bool:
        """Read with our own client. Return False if the server refuses every presigned URL.

        After a refusal it signs again, and after a second it looks for new credentials.
        """
        for refusals in range(3):
            if refusals == 2:
                await self._find_credentials_again()
            url = await self._signed_url(file.name, renew=refusals > 0)
            reply = await self._client.request("GET", url, {}, wanted=wanted)
            if reply.ok:
                return True
            if reply.status not in _REFUSALS:
                raise reply.error(wanted.where)
            if b"RequestTimeout" in reply.body:
                raise TransientError(f"{wanted.where}: RequestTimeout")
        return False

    async def _read_through_botocore(self, file: FileInfo, wanted: Range) -> None:
        key = self._prefix + file.name
        response = await self._call("get_object", file.name, Key=key, Range=wanted.header)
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
        except LayerfeedError:
            raise
        except Exception as error:  # botocore passes on aiohttp's many errors as they are.
            raise TransientError(f"{wanted.where}: {type(error).__name__}") from None
        finally:
            response["Body"].close()

    async def _signed_url(self, name: str, *, renew: bool) -> str:
        """A presigned URL for a file. One serves many reads, since signing takes time."""
        url, signed_at = self._urls.get(name, ("", 0.0))
        if renew or not url or time.time() - signed_at > _RESIGN_SECONDS:
            target = {"Bucket": self._bucket, "Key": self._prefix + name}
            try:
                s3 = await self._connect()
                url = await s3.generate_presigned_url("get_object", target, _URL_SECONDS)
            except (boto.BotoCoreError, boto.ClientError) as error:
                raise self._explain(error, name) from None
            self._urls[name] = url, time.time()
        return url

    async def _call(self, method: str, name: str, **arguments: Any) -> Any:
        """Make one request of the S3 API about the file `name`.

        It goes to botocore's client, because s3fs would nest its own retries inside ours.
        """
        try:
            s3 = await self._connect()
            call = getattr(s3, method)
            extra = self._fs._get_s3_method_kwargs(call, self._fs.req_kw)
            return await call(**{**extra, "Bucket": self._bucket, **arguments})
        except (boto.BotoCoreError, boto.ClientError) as error:
            raise self._explain(error, name) from None

    async def _connect(self) -> Any:
        """Return botocore's client. The first call opens it, anonymous if it finds no keys."""
        async with self._connecting:
            if self._s3 is None:
                s3 = await self._open_client(self._options)
                if not self._fs.anon and s3._request_signer._credentials is None:
                    s3 = await self._open_client(self._options | {"anon": True})
                if s3.meta.endpoint_url.endswith(".amazonaws.com"):
                    await self._move_to_bucket_region()
            return self._s3

    async def _find_credentials_again(self) -> None:
        """Open a new client, because botocore reads the environment and its files only once."""
        async with self._connecting:
            if time.monotonic() - self._connected_at > _RECONNECT_SECONDS:
                await self._open_client(self._options)

    async def _open_client(self, options: dict[str, Any]) -> Any:
        config = {"max_pool_connections": 64, "retries": {"total_max_attempts": 1}}
        if not options.get("anon"):
            config["signature_version"] = "s3v4"
        settings = options | {
            "config_kwargs": config | options.get("config_kwargs", {}),
            "asynchronous": True,
            "skip_instance_cache": True,
            "cache_regions": False,
        }
        try:
            self._fs = s3fs.S3FileSystem(**settings)
            self._s3 = await self._fs.set_session()
        except (TypeError, ValueError) as error:
            raise OptionError(
                f"s3fs refuses the S3 settings: {redact(str(error))}. "
                "Check storage_options and the AWS_* variables."
            ) from None
        self._options = options
        self._connected_at = time.monotonic()
        self._clients.append(self._s3)  # Calls may still be running on an earlier one.
        return self._s3

    async def _move_to_bucket_region(self) -> None:
        """Open a client for the region that the bucket is in, if that is another.

        botocore follows a redirect to another region, but signs URLs for its own.
        """
        try:
            response = await self._s3.head_bucket(Bucket=self._bucket)
        except boto.ClientError as error:
            response = error.response
        region = response["ResponseMetadata"].get("HTTPHeaders", {}).get("x-amz-bucket-region")
        if region and region != self._s3.meta.region_name:
            client = self._options.get("client_kwargs", {}) | {"region_name": region}
            await self._open_client(self._options | {"client_kwargs": client})

    def _where(self, name: str) -> str:
        return f"s3://{self._bucket}/{self._prefix}{name}"

    def _explain(self, error: Exception, name: str) -> Exception:
        """Turn botocore's error into one that asks for a retry, or that names a cure."""
        where = self._where(name)
        if isinstance(error, boto.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
            return StoreError(
                f"The TLS certificate of the server of {where} is not trusted. "
                "For a private CA, set AWS_CA_BUNDLE to its bundle."
            )
        if isinstance(error, boto.ConnectionError | boto.HTTPClientError):
            return TransientError(f"cannot reach the S3 endpoint: {redact(str(error))}")
        if isinstance(error, boto.CredentialRetrievalError | boto.MetadataRetrievalError):
            return TransientError(f"cannot get credentials: {redact(str(error))}")
        if not isinstance(error, boto.ClientError):
            return StoreError(f"Cannot open {where}: {redact(str(error))}. Check the S3 settings.")
        about = error.response.get("ResponseMetadata", {})
        status = about.get("HTTPStatusCode", 0)
        code = error.response["Error"].get("Code", "")
        if code == "NoSuchBucket":
            return StoreError(
                f"The bucket {self._bucket!r} does not exist. Check its name and the endpoint."
            )
        if status == 404:
            return MissingFileError(f"{where} does not exist.")
        if status in (412, 416):
            return ChangedError.of(where)
        if status in (429, 503):
            wait = retry_after(about.get("HTTPHeaders", {}))
            return ThrottledError(f"{where}: HTTP {status} {code}", retry_after=wait)
        if status >= 500 or code == "RequestTimeout":
            return TransientError(f"{where}: HTTP {status} {code}")
        if status in (401, 403) or code in _BAD_KEYS:
            cure = (
                "No credentials were used: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                "AWS_PROFILE."
                if self._fs.anon
                else "Check the credentials and their s3:GetObject right. For a public bucket, "
                'pass storage_options={"anon": True}.'
            )
            return DeniedError(f"Access to {where} is denied ({code}). {cure}")
        return StoreError(
            f"{where}: HTTP {status} ({code}). Check the endpoint and the region, and that the "
            "credentials have not expired."
        )
