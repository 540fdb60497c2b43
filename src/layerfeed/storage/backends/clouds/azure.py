"""Azure Blob Storage and Data Lake Storage, with the credentials that adlfs finds."""

import datetime
import inspect
import threading
import time
from dataclasses import replace
from typing import Any

import fsspec.asyn

from layerfeed.common.errors import ChangedError, StoreError
from layerfeed.storage.backends.clouds.signed import Signed, SignedStore
from layerfeed.storage.network.replies import Range, Reply, version_of
from layerfeed.storage.protocol import FileInfo

_API_VERSION = "2021-08-06"  # Without one, the service speaks a version that has no OAuth.
_SCOPE = "https://storage.azure.com/.default"
_SIGNATURE_LIFETIME = datetime.timedelta(hours=1)
_CLOCK_SKEW = datetime.timedelta(minutes=15)
_TOKEN_MARGIN_SECONDS = 300


class AzureStore(SignedStore):
    """A file's version is its ETag, in quotes as adlfs gives it."""

    PACKAGE = "adlfs"
    REFUSALS = (400, 401, 403)  # An account's policy may forbid the signatures that we make.
    CURE = (
        "Run `az login` or pass a key in storage_options, and check its role Storage Blob Data "
        'Reader. For a public container, pass {"anon": True}.'
    )

    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(url, **options)
        self._token: Any = None
        self._getting_token = threading.Lock()

    def _sign(self, files: Any, path: str) -> Signed:
        from azure.storage.blob import generate_blob_sas

        container, _, name = path.partition("/")
        credential = files.service_client.credential
        url = files.service_client.get_blob_client(container, name).url  # With any SAS token.
        headers = {"x-ms-version": _API_VERSION}
        if hasattr(credential, "account_key"):
            now = datetime.datetime.now(datetime.UTC)
            url += "?" + generate_blob_sas(
                credential.account_name,
                container,
                name,
                account_key=credential.account_key,
                permission="r",
                start=now - _CLOCK_SKEW,
                expiry=now + _SIGNATURE_LIFETIME,
            )
        elif hasattr(credential, "signature"):
            url += "?" + credential.signature.removeprefix("?")
        elif hasattr(credential, "get_token") and url.startswith("https://"):
            headers["Authorization"] = f"Bearer {self._token_from(credential, files.loop)}"
        return Signed(url, headers)

    def _token_from(self, credential: Any, loop: Any) -> str:
        """One token serves all files, since the credential of `az login` runs `az` for each."""
        with self._getting_token:
            if not self._token or self._token.expires_on - time.time() < _TOKEN_MARGIN_SECONDS:
                if inspect.iscoroutinefunction(credential.get_token):
                    self._token = fsspec.asyn.sync(loop, credential.get_token, _SCOPE)
                else:
                    self._token = credential.get_token(_SCOPE)
            return str(self._token.token)

    async def _stat_directly(self, name: str) -> FileInfo:
        reply = await self._request(name, lambda s: self._client.request("HEAD", s.url, s.headers))
        if reply.headers["x-ms-error-code"] == "ContainerNotFound":
            raise StoreError(
                f"The container of {self._label} does not exist. Check its name and the account."
            )
        if reply.headers["x-ms-error-code"] == "PublicAccessNotPermitted":  # Its status is 409.
            raise self._denial(name)
        if not reply.ok:
            raise self._error(reply, name)
        size = int(reply.headers["Content-Length"])
        return FileInfo(name, size, f'"{version_of(reply.headers)}"')

    async def _read_directly(self, file: FileInfo, wanted: Range) -> None:
        pinned = replace(wanted, version=file.version.strip('"'))

        async def send(signed: Signed) -> Reply:
            headers = signed.headers | {"If-Match": file.version}
            return await self._client.request("GET", signed.url, headers, wanted=pinned)

        reply = await self._request(file.name, send)
        if reply.status == 404:
            raise ChangedError.of(wanted.where)
        if not reply.ok:
            raise self._error(reply, file.name)
