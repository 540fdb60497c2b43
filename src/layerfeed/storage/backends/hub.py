"""A model repository on the Hugging Face Hub, pinned to one commit.

huggingface_hub supplies the settings, the token and its cache. The requests go through our own
client, so that looking a file up and reading it share proxies, certificates and retries.
"""

import asyncio
import builtins
import contextlib
import json
import re
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import build_hf_headers, validate_repo_id  # type: ignore[attr-defined]

from layerfeed.common.errors import DeniedError, MissingFileError, StoreError
from layerfeed.storage.backends.local import LocalStore
from layerfeed.storage.network.client import HttpClient, Range, Reply
from layerfeed.storage.protocol import FileInfo, LocalFile, check_range
from layerfeed.storage.urls import origin, redact
from layerfeed.storage.workers import Workers

_COMMIT = re.compile("[0-9a-f]{40}")
_SHA256 = re.compile('"?([0-9a-f]{64})"?')
_EXPIRED = (400, 401, 403, 404, 410)  # What CDNs say to a signed URL that is too old.
_LISTING_BYTES = 64 << 20
_LOG_IN = "pass token=, set HF_TOKEN or run `hf auth login`"


class HubStore:
    """Reads a file from the Hub cache if it is there, and from the Hub if not."""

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
        validate_repo_id(repo)
        self.repo = repo
        self.commit: str | None = None
        self._revision = revision or "main"
        self._prefix = f"{subfolder}/" if subfolder else ""
        self._endpoint = (endpoint or constants.ENDPOINT).rstrip("/")
        self._offline = offline or constants.HF_HUB_OFFLINE
        self._headers = build_hf_headers(token=token, library_name="layerfeed")
        self._cached: LocalStore | None = None
        self._workers = Workers("layerfeed-hub")
        self._client = HttpClient()
        self._urls: dict[str, str] = {}
        self._sha256: dict[str, str] = {}
        self._pinning = asyncio.Lock()
        self._renewing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def list(self) -> builtins.list[str]:
        commit = await self._pin()
        if self._offline:
            return await self._cached.list() if self._cached else []
        try:
            _, names = await self._describe(commit)
        except StoreError:  # Some mirrors serve the files alone.
            raise NotImplementedError("this Hub has no listing") from None
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]

    async def stat(self, name: str) -> FileInfo:
        commit = await self._pin()
        if self._cached:
            with contextlib.suppress(MissingFileError):
                return await self._cached.stat(name)
        if self._offline:
            raise MissingFileError(
                f"{self._where(name)} is not in the Hub cache, and the Hub is offline."
            )
        size = await self._resolve(name)
        return FileInfo(name, size, commit)

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        check_range(file, offset, buffer)
        if self._cached and isinstance(file, LocalFile):
            await self._cached.read_into(file, offset, buffer)
            return
        if not buffer:
            return
        # A commit's files never change, and the CDN's ETag is not the Hub's.
        wanted = Range(self._where(file.name), offset, buffer, file.size, version=None)
        url = self._urls[file.name]
        reply = await self._get(url, wanted)
        if reply.status in _EXPIRED:
            async with self._renewing[file.name]:
                if self._urls[file.name] is url:  # Or another read has renewed it meanwhile.
                    await self._resolve(file.name)
            reply = await self._get(self._urls[file.name], wanted)
        if not reply.ok:
            raise self._explain(reply, wanted.where)

    async def aclose(self) -> None:
        self._client.close()
        self._workers.close()
        if self._cached:
            await self._cached.aclose()

    def sha256_of(self, name: str) -> str | None:
        """The digest that the Hub listed for a file. It lists them for large files only."""
        return self._sha256.get(name)

    async def go_offline(self) -> str | None:
        """Use the Hub cache alone, and return the commit that it has for this revision.

        It returns None if the cache lacks the revision, or if another commit is pinned already.
        """
        snapshot = await self._find_snapshot(self._revision)
        if snapshot is None or self.commit not in (None, snapshot.name):
            return None
        self._offline = True
        return snapshot.name

    async def _get(self, url: str, wanted: Range) -> Reply:
        """Ask for a range. The token goes to the Hub alone, and never to its CDN."""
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
        if digest := _SHA256.fullmatch(reply.headers.get("X-Linked-Etag", "")):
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

    async def _pin(self) -> str:
        """Return the commit that is read. The first call fixes it, and finds it in the cache."""
        async with self._pinning:
            if self.commit is None:
                commit = await self._find_commit()
                if snapshot := await self._find_snapshot(commit):
                    self._cached = LocalStore(snapshot / self._prefix)
                self.commit = commit
            return self.commit

    async def _find_commit(self) -> str:
        """The commit that the revision stands for now."""
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        if self._offline:
            if snapshot := await self._find_snapshot(self._revision):
                return snapshot.name
            raise StoreError(
                f"{self.repo} is not in the Hub cache, and HF_HUB_OFFLINE or local_files_only "
                "forbids the network. Unset it, or give a folder."
            )
        reply = await self._head("config.json", self._revision)
        commit = reply.headers.get("X-Repo-Commit", "")
        if _COMMIT.fullmatch(commit):
            return commit
        if reply.ok or reply.location or reply.status == 404:
            commit, _ = await self._describe(self._revision)
            return commit
        raise self._explain(reply, self.repo)

    async def _find_snapshot(self, revision: str) -> Path | None:
        """The revision's folder in the Hub cache, if it has one. Its name is the commit."""

        def look() -> str:
            # With every file ignored, a folder that holds only some of them will do.
            return snapshot_download(
                self.repo, revision=revision, local_files_only=True, ignore_patterns="*"
            )

        try:
            snapshot = Path(await self._workers.run(look, must_wait=lambda: False))
        except OSError:  # The library's error for a revision that is not cached is one too.
            return None
        return snapshot if _COMMIT.fullmatch(snapshot.name) else None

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
        """The error for a failed reply. `where` is None if it was about the whole repository."""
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
