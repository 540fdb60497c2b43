"""A model repository on the Hugging Face Hub, pinned to one commit."""

import asyncio
import builtins
import json
import re
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from layerfeed.common.errors import DeniedError, MissingFileError, StoreError
from layerfeed.storage.backends.local import LocalStore
from layerfeed.storage.network.client import HttpClient, Range, Reply
from layerfeed.storage.protocol import FileInfo, LocalFile, check_range
from layerfeed.storage.urls import origin, redact

_COMMIT = re.compile("[0-9a-f]{40}")
_LISTING_BYTES = 64 << 20
_LOG_IN = "pass token=, set HF_TOKEN or run `hf auth login`"


class HubStore:
    def __init__(
        self,
        repo: str,
        *,
        revision: str | None = None,
        subfolder: str = "",
        token: str | bool | None = None,
        endpoint: str | None = None,
        offline: bool = False,
    ) -> None:
        self.repo = repo
        self.commit: str | None = None
        self._revision = revision or "main"
        self._prefix = subfolder and f"{subfolder}/"
        self._endpoint = (endpoint or constants.ENDPOINT).rstrip("/")
        self._offline = offline or constants.HF_HUB_OFFLINE
        self._headers = build_hf_headers(token=token, library_name="layerfeed")
        self._cache = Path(
            constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model")
        )
        self._snapshot: LocalStore | None = None
        self._client = HttpClient()
        self._urls: dict[str, str] = {}
        self._sha256: dict[str, str] = {}
        self._pinning = asyncio.Lock()
        self._renewing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def list(self) -> builtins.list[str]:
        snapshot = await self._pin()
        if self._offline:
            return await snapshot.list()
        try:
            _, names = await self._describe(str(self.commit))
        except StoreError:  # Some mirrors serve the files alone.
            raise NotImplementedError("this Hub has no listing") from None
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]

    async def stat(self, name: str) -> FileInfo:
        snapshot = await self._pin()
        try:
            return await snapshot.stat(name)
        except MissingFileError:
            if self._offline:
                raise MissingFileError(
                    f"{self._where(name)} is not in the Hub cache, and the Hub is offline."
                ) from None
        return FileInfo(name, await self._resolve(name), str(self.commit))

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        check_range(file, offset, buffer)
        if isinstance(file, LocalFile):
            return await (await self._pin()).read_into(file, offset, buffer)
        if not buffer:
            return None
        # A commit's files never change, and the CDN's ETag is not the Hub's.
        wanted = Range(self._where(file.name), offset, buffer, file.size, version=None)
        url = self._urls[file.name]
        reply = await self._get(url, wanted)
        if reply.status in (400, 401, 403, 404, 410):  # Signed URLs last about an hour.
            async with self._renewing[file.name]:
                if self._urls[file.name] is url:
                    await self._resolve(file.name)
            reply = await self._get(self._urls[file.name], wanted)
        if not reply.ok:
            raise self._explain(reply, wanted.where)
        return None

    async def aclose(self) -> None:
        self._client.close()
        if self._snapshot:
            await self._snapshot.aclose()

    def sha256_of(self, name: str) -> str | None:
        return self._sha256.get(name)

    async def go_offline(self) -> str | None:
        """If the Hub cache has this revision, use that alone, and return its commit."""
        commit = self._revision if _COMMIT.fullmatch(self._revision) else self._cached_commit()
        if self.commit in (None, commit) and (self._cache / "snapshots" / str(commit)).is_dir():
            self._offline = True
            return commit
        return None

    async def _get(self, url: str, wanted: Range) -> Reply:
        headers = self._headers if origin(url) == origin(self._endpoint) else {}
        return await self._client.request("GET", url, headers, wanted=wanted)

    async def _head(self, name: str, revision: str) -> Reply:
        # Without Range, or the signed URL would be good for that range alone.
        path = f"{self.repo}/resolve/{quote(revision, safe='')}/{quote(self._prefix + name)}"
        return await self._client.request(
            "HEAD", f"{self._endpoint}/{path}", self._headers, leave_origin=False
        )

    async def _resolve(self, name: str) -> int:
        """Learn where a file's bytes are served, and return its size."""
        reply = await self._head(name, str(self.commit))
        size = reply.headers["X-Linked-Size"]
        if digest := re.fullmatch(r'"?([0-9a-f]{64})"?', reply.headers.get("X-Linked-Etag", "")):
            self._sha256[name] = digest[1]
        if reply.location and not size:
            reply = await self._client.request("HEAD", reply.location, {})
        if not (reply.ok or reply.location):
            raise self._explain(reply, self._where(name))
        size = size or reply.headers.get("Content-Length", "")
        if not size.isdecimal():
            raise StoreError(f"The Hub gives no size for {self._where(name)}. Check HF_ENDPOINT.")
        self._urls[name] = reply.location or reply.url
        return int(size)

    async def _pin(self) -> LocalStore:
        """Fix the commit, and return that commit's folder in the Hub cache."""
        async with self._pinning:
            if self._snapshot is None:
                self.commit = await self._find_commit()
                self._snapshot = LocalStore(self._cache / "snapshots" / self.commit / self._prefix)
            return self._snapshot

    async def _find_commit(self) -> str:
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        if self._offline:
            if commit := self._cached_commit():
                return commit
            raise StoreError(
                f"{self.repo} is not in the Hub cache, and HF_HUB_OFFLINE or local_files_only "
                "forbids the network. Unset it, or give a folder."
            )
        reply = await self._head("config.json", self._revision)
        if _COMMIT.fullmatch(commit := reply.headers.get("X-Repo-Commit", "")):
            return commit
        if reply.ok or reply.location or reply.status == 404:
            return (await self._describe(self._revision))[0]
        raise self._explain(reply, self.repo)

    def _cached_commit(self) -> str | None:
        try:
            commit = (self._cache / "refs" / self._revision).read_text().strip()
        except OSError:
            return None
        return commit if _COMMIT.fullmatch(commit) else None

    async def _describe(self, revision: str) -> tuple[str, builtins.list[str]]:
        """A revision's commit and file names."""
        url = f"{self._endpoint}/api/models/{self.repo}/revision/{quote(revision, safe='')}"
        reply = await self._client.request("GET", url, self._headers, limit=_LISTING_BYTES)
        if not reply.ok:
            raise self._explain(reply, None)
        try:
            info = json.loads(reply.body)
            if _COMMIT.fullmatch(info["sha"]):
                return info["sha"], [file["rfilename"] for file in info.get("siblings", [])]
        except (ValueError, KeyError, TypeError):
            pass
        raise StoreError(f"{redact(self._endpoint)} does not answer as a Hub. Check HF_ENDPOINT.")

    def _where(self, name: str) -> str:
        return f"{self.repo}/{self._prefix}{name}"

    def _explain(self, reply: Reply, where: str | None) -> Exception:
        code = reply.headers["X-Error-Code"]
        if code == "GatedRepo":
            return DeniedError(
                f"{self.repo} is gated. Accept its terms at {redact(self._endpoint)}/{self.repo}, "
                f"then {_LOG_IN}."
            )
        if code == "RevisionNotFound":
            return StoreError(
                f"{self.repo} has no revision {self._revision!r}. Give a branch, a tag or a commit."
            )
        if code == "RepoNotFound" or reply.status == 401 or (reply.status == 404 and not where):
            at = "" if self._revision == "main" else f" at revision {self._revision!r}"
            return StoreError(
                f"{self.repo} was not found{at}, as a folder or on the Hub. "
                f"Check the name. If the repository is private, {_LOG_IN}."
            )
        return reply.error(where or self.repo)
