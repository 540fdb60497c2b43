"""One bucket's S3 API: credentials, the region, signatures and errors, by s3fs and botocore."""

import asyncio
import re
import time
from typing import Any

import botocore.exceptions as boto
import s3fs

from layerfeed.common.errors import (
    ChangedError,
    DeniedError,
    MissingFileError,
    OptionError,
    StoreError,
    ThrottledError,
    TransientError,
)
from layerfeed.storage.network.concurrency import MOST_IN_FLIGHT
from layerfeed.storage.network.replies import retry_after
from layerfeed.storage.urls import redact

_RECONNECT_SECONDS = 1.0
_AWS_HOST = re.compile(r"\.amazonaws\.com(\.cn)?/?$")
_MULTI_REGION_ACCESS_POINT = re.compile(r"arn:[^:]*:s3::")
_BUCKET_AND_PREFIX = re.compile(r"(arn:.*?[:/](?:accesspoint|bucket)[:/][^/]+|[^/]*)/?(.*)", re.S)
# All but the first say that an upload was damaged on its way.
_PASSING_CODES = ("RequestTimeout", "BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch")
_BAD_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")


def split_url(url: str) -> tuple[str, str]:
    """The bucket of a folder's URL, and the prefix of the keys in that folder."""
    match = _BUCKET_AND_PREFIX.fullmatch(url.partition("://")[2])
    assert match
    folder = match[2].rstrip("/")
    return match[1], folder and f"{folder}/"


class S3Api:
    """`bucket` is a name, or an access point's ARN. `options` are those of s3fs."""

    def __init__(self, bucket: str, options: dict[str, Any]) -> None:
        self.bucket = bucket
        self.is_express = bucket.endswith("--x-s3")
        self._options = options
        self._fs: Any = None
        self._s3: Any = None
        self._clients: list[Any] = []
        self._is_ready = False
        self._connected_at = 0.0
        self._connecting = asyncio.Lock()

    def where(self, key: str) -> str:
        return f"s3://{self.bucket}/{key}"

    async def call(self, method: str, **arguments: Any) -> Any:
        """Make one request. It goes to botocore, because s3fs would nest its retries in ours."""
        try:
            call = getattr(await self._connect(), method)
            extra = self._fs._get_s3_method_kwargs(call, self._fs.req_kw)
            return await call(**{**extra, "Bucket": self.bucket, **arguments})
        except (boto.BotoCoreError, boto.ClientError) as error:
            key = arguments.get("Key") or arguments.get("Prefix", "")
            raise self._explain(error, key) from None

    async def presign(self, key: str, seconds: int) -> str:
        """A URL from which anyone can read the object for that long."""
        target = {"Bucket": self.bucket, "Key": key}
        try:
            s3 = await self._connect()
            return str(await s3.generate_presigned_url("get_object", target, seconds))
        except (boto.BotoCoreError, boto.ClientError) as error:
            raise self._explain(error, key) from None

    @property
    def verify(self) -> bool | str:
        """The CA bundle that botocore uses, or else whether it checks certificates. Call first."""
        verify: bool | str | None = self._options.get("client_kwargs", {}).get("verify")
        if verify is None:
            return self._fs.session.get_config_variable("ca_bundle") or True
        return verify

    async def find_credentials_again(self) -> None:
        """Open a new client, because botocore reads the environment and its files only once."""
        async with self._connecting:
            if time.monotonic() - self._connected_at > _RECONNECT_SECONDS:
                await self._open_client(self._options)

    async def aclose(self) -> None:
        while self._clients:
            await self._clients.pop().close()

    async def _connect(self) -> Any:
        """Return botocore's client. The first call opens it, anonymous if it finds no keys."""
        async with self._connecting:
            if self._s3 is None:
                s3 = await self._open_client(self._options)
                if not self._fs.anon and s3._request_signer._credentials is None:
                    await self._open_client(self._options | {"anon": True})
            if not self._is_ready:
                has_own_endpoint = self.is_express or self.bucket.startswith("arn:")
                if _AWS_HOST.search(self._s3.meta.endpoint_url) and not has_own_endpoint:
                    await self._move_to_regional_host()
                self._is_ready = True
            return self._s3

    async def _open_client(self, options: dict[str, Any]) -> Any:
        config = {"max_pool_connections": MOST_IN_FLIGHT, "retries": {"total_max_attempts": 1}}
        has_own_scheme = self.is_express or _MULTI_REGION_ACCESS_POINT.match(self.bucket)
        if not (options.get("anon") or has_own_scheme):
            config["signature_version"] = "s3v4"  # botocore would presign by version 2.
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

    async def _move_to_regional_host(self) -> None:
        """Open a client that presigns for the bucket's region, and for that region's host.

        botocore follows a redirect to another region, but presigns for its own. Unless it is given
        an addressing style, it also presigns for the global host, which newer regions refuse.
        """
        try:
            response = await self._s3.head_bucket(Bucket=self.bucket)
        except boto.ClientError as error:
            response = error.response
            if response["ResponseMetadata"].get("HTTPStatusCode", 0) >= 500:
                raise
        region = response["ResponseMetadata"].get("HTTPHeaders", {}).get("x-amz-bucket-region")
        region = region or self._s3.meta.region_name
        s3_config = dict(self._s3.meta.config.s3 or {})
        # A VPC endpoint has no host for each bucket in every DNS set-up, so it keeps its style.
        is_default_host = self._s3.meta.endpoint_url.startswith(("https://s3.", "http://s3."))
        if is_default_host and s3_config.get("addressing_style", "auto") == "auto":
            s3_config["addressing_style"] = "virtual"
        client = self._options.get("client_kwargs", {}) | {"region_name": region}
        config = self._options.get("config_kwargs", {}) | {"s3": s3_config}
        await self._open_client(self._options | {"client_kwargs": client, "config_kwargs": config})

    def _explain(self, error: Exception, key: str) -> Exception:
        """Turn botocore's error into one that asks for a retry, or that names a cure."""
        where = self.where(key)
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
                f"The bucket {self.bucket!r} does not exist. Check its name and the endpoint."
            )
        if status == 404:
            return MissingFileError(f"{where} does not exist.")
        if status in (412, 416):
            return ChangedError.of(where)
        if status in (429, 503):
            wait = retry_after(about.get("HTTPHeaders", {}))
            return ThrottledError(f"{where}: HTTP {status} {code}", retry_after=wait)
        if status >= 500 or code in _PASSING_CODES:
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
