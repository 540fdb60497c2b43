"""A folder in a storage bucket on the Hugging Face Hub."""

import builtins
import json
import re
from urllib.parse import quote, urljoin

from huggingface_hub import constants

from layerfeed.common.errors import DeniedError, StoreError
from layerfeed.storage.backends.hub.client import LOG_IN, HubClient, Link
from layerfeed.storage.network.replies import Reply
from layerfeed.storage.protocol import FileInfo, check_range

_NEXT_PAGE = re.compile(r'<([^>]*)>\s*;\s*rel="?next\b')


class BucketStore:
    """Looks each file up once, and reads it from the CDN. Only `list` uses the Hub's API quota.

    A bucket's files can be replaced, but a signed URL stands for the content that was looked up.
    """

    def __init__(
        self,
        bucket: str,
        folder: str,
        *,
        token: str | bool | None = None,
        endpoint: str | None = None,
        offline: bool = False,
    ) -> None:
        self._label = f"hf://buckets/{bucket}"
        if offline or constants.HF_HUB_OFFLINE:
            raise StoreError(
                f"{self._label} is a bucket, and HF_HUB_OFFLINE or local_files_only forbids the "
                "network. Unset it, or give a folder."
            )
        self._bucket = bucket
        self._prefix = f"{folder}/" if folder else ""
        self._hub = HubClient(endpoint, token, self._explain)
        self._links: dict[FileInfo, Link] = {}

    async def list(self) -> builtins.list[str]:
        return await self._list("", recursive=True)

    async def list_folder(self, folder: str) -> builtins.list[str]:
        names = await self._list(folder, recursive=False)
        return [name for name in names if name.rpartition("/")[0] == folder]

    async def _list(self, folder: str, *, recursive: bool) -> builtins.list[str]:
        prefix = quote((self._prefix + folder).removesuffix("/"), safe="")
        tree = f"{self._hub.endpoint}/api/buckets/{self._bucket}/tree/{prefix}".removesuffix("/")
        url = f"{tree}?recursive={str(recursive).lower()}"
        paths = []
        while url:
            reply = await self._hub.get(url)
            if not reply.ok:
                raise self._explain(reply, f"{self._label}/{self._prefix}")
            try:
                paths += [item["path"] for item in json.loads(reply.body) if item["type"] == "file"]
            except (ValueError, KeyError, TypeError):
                raise self._hub.not_a_hub() from None
            more = _NEXT_PAGE.search(reply.headers.get("Link", ""))
            url = urljoin(reply.url, more[1]) if more else ""
        # The Hub matches the prefix as text, so `model` also finds `model-2`.
        return [path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)]

    async def stat(self, name: str) -> FileInfo:
        path = self._prefix + name
        address = f"{self._hub.endpoint}/buckets/{self._bucket}/resolve/{quote(path, safe='')}"
        link = await self._hub.resolve(address, f"{self._label}/{path}")
        content = link.content
        file = FileInfo(name, content.size, content.xet_hash or content.digest or link.etag or "")
        self._links[file] = link
        return file

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        check_range(file, offset, buffer)
        await self._hub.read_into(self._links[file], offset, buffer, may_change=True)

    async def aclose(self) -> None:
        self._hub.close()

    def _explain(self, reply: Reply, where: str) -> Exception:
        if reply.headers["X-Error-Code"] == "RepoNotFound" or reply.status == 401:
            return DeniedError(
                f"The bucket {self._label} was not found. Check the name. If it is private, "
                f"{LOG_IN}."
            )
        return reply.error(where)
