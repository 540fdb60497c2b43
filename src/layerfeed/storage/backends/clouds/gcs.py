"""Google Cloud Storage, by its JSON API, with the credentials that gcsfs finds."""

import json
from typing import Any
from urllib.parse import quote, urlencode

from layerfeed.common.errors import ChangedError, StoreError
from layerfeed.storage.backends.clouds.signed import NeedsPackageError, Signed, SignedStore
from layerfeed.storage.network.replies import Range, Reply
from layerfeed.storage.protocol import FileInfo

_METADATA_BYTES = 1 << 20


class GcsStore(SignedStore):
    """A file's version is its generation. It needs only the right `storage.objects.get`."""

    PACKAGE = "gcsfs"
    REFUSALS = (400,)  # A zonal bucket may serve gRPC alone.
    CURE = (
        "Run `gcloud auth application-default login` or pass a token in storage_options, and check "
        "its storage.objects.get right."
    )

    def _sign(self, files: Any, path: str) -> Signed:
        if set(files.session_kwargs) - {"trust_env", "timeout"}:
            raise NeedsPackageError("only gcsfs takes session_kwargs")
        if getattr(files, "_use_client_cert", False):
            raise NeedsPackageError("only gcsfs presents a client certificate")
        bucket, _, key = path.partition("/")
        headers: dict[str, str] = {}
        files.credentials.apply(headers)
        # As a parameter, the project that pays needs no header beside Authorization.
        payer = headers.pop("x-goog-user-project", None)
        if files.requester_pays:
            payer = files.project if files.requester_pays is True else files.requester_pays
        query = urlencode({"userProject": payer} if payer else {})
        headers = {name: headers[name] for name in headers if name.lower() == "authorization"}
        return Signed(f"{files.base}b/{bucket}/o/{quote(key, safe='')}?{query}", headers)

    async def _stat_directly(self, name: str) -> FileInfo:
        reply = await self._get(name, "alt=json")
        if reply.status == 404 and b"bucket does not exist" in reply.body:
            raise StoreError(f"The bucket of {self._label} does not exist. Check its name.")
        if not reply.ok:
            raise self._error(reply, name)
        about = json.loads(reply.body)
        if about.get("contentEncoding") == "gzip":
            raise StoreError(
                f"{self._where(name)} is stored compressed, so its ranges are not the file's. "
                "Upload it again without gzip."
            )
        return FileInfo(name, int(about["size"]), str(about["generation"]))

    async def _read_directly(self, file: FileInfo, wanted: Range) -> None:
        reply = await self._get(file.name, f"alt=media&generation={file.version}", wanted)
        # Who may not list gets 403 for a generation that is gone.
        if reply.status == 404 or (reply.status == 403 and await self.stat(file.name) != file):
            raise ChangedError.of(wanted.where)
        if not reply.ok:
            raise self._error(reply, file.name)

    async def _get(self, name: str, query: str, wanted: Range | None = None) -> Reply:
        async def send(signed: Signed) -> Reply:
            url = signed.url + ("" if signed.url.endswith("?") else "&") + query
            if wanted:
                url = url.replace("/storage/v1/", "/download/storage/v1/", 1)
            return await self._client.request(
                "GET", url, signed.headers, wanted=wanted, limit=_METADATA_BYTES
            )

        return await self._request(name, send)
