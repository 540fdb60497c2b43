"""A model repository on the Hugging Face Hub, pinned to one commit."""

import asyncio
import builtins
import contextlib
import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from layerfeed.common.errors import DeniedError, MissingFileError, StoreError
from layerfeed.storage.backends.hub.cache import COMMIT, HubCache, is_weight_file, weight_files_in
from layerfeed.storage.backends.hub.client import LOG_IN, Content, HubClient, Link
from layerfeed.storage.backends.local import LocalStore
from layerfeed.storage.cache.folder import CacheFolder
from layerfeed.storage.cache.offline import OfflineRecord, RecordedFile
from layerfeed.storage.heartbeat import own_heartbeat
from layerfeed.storage.network.replies import Reply
from layerfeed.storage.protocol import FileInfo, FileWithAlias, check_range
from layerfeed.storage.urls import redact
from layerfeed.storage.workers import Workers


class HubStore:
    """Reads a file from the Hub cache if it is there, and from the Hub if not.

    Offline, the disk cache's record of an earlier run stands in for the Hub. `label` is the source
    under which the disk cache knows the model.
    """

    def __init__(
        self,
        repo: str,
        *,
        revision: str | None = None,
        subfolder: str = "",
        token: str | bool | None = None,
        endpoint: str | None = None,
        offline: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        label: str = "",
        for_offline_use: bool = False,
    ) -> None:
        validate_repo_id(repo)
        self.repo = repo
        self.commit: str | None = None
        self.offline = offline or constants.HF_HUB_OFFLINE
        self._revision = revision or "main"
        self._prefix = f"{subfolder}/" if subfolder else ""
        self.record = OfflineRecord(label or repo, self._revision, is_open=for_offline_use)
        self._cache_dir = cache_dir
        self._hub = HubClient(endpoint, token, self._explain)
        self._hub_cache = HubCache(repo, cache_dir)
        self._snapshots: builtins.list[Path] = []
        self._disk = LocalStore(os.sep)  # It is asked for whole paths.
        self._workers = Workers("layerfeed-hub")
        self._files: dict[str, FileInfo] = {}
        self._on_disk: dict[FileInfo, FileInfo] = {}
        self._links: dict[str, Link] = {}
        self._pinning = asyncio.Lock()

    @property
    def name(self) -> tuple[str, str | None]:
        """The source that opens it again, and the revision unless that is the default."""
        source = f"hf://{self.repo}/{self._prefix[:-1]}" if self._prefix else self.repo
        return source, None if self._revision == "main" else self._revision

    async def list(self) -> builtins.list[str]:
        commit = await self._pin()
        if self.record.listing is not None:
            return self.record.listing
        if self.offline:
            return sorted({*await self._list_snapshots(), *self.record.present})
        try:
            _, paths = await self._describe(commit)
        except StoreError:  # Some mirrors serve the files alone.
            raise NotImplementedError("this Hub has no listing") from None
        inside = (path for path in paths if path.startswith(self._prefix))
        self.record.listing = [path.removeprefix(self._prefix) for path in inside]
        return self.record.listing

    async def stat(self, name: str) -> FileInfo:
        commit = await self._pin()
        if name not in self._files:  # The first answer stands, whatever is downloaded meanwhile.
            file = await self._find_in_snapshots(name) or await self._find_by_content(name, commit)
            self._files.setdefault(name, file)
        return self._files[name]

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        check_range(file, offset, buffer)
        if file in self._on_disk:
            await self._disk.read_into(self._on_disk[file], offset, buffer)
        elif not self.offline:
            try:
                await self._hub.read_into(self._links[file.name], offset, buffer, may_change=False)
            except BaseException:
                arrived = buffer[: own_heartbeat().filled]  # The retry asks only for the rest.
                self.record.add_range(file.name, offset, arrived)
                raise
            self.record.add_range(file.name, offset, buffer)
        elif not self.record.read_into(file.name, offset, buffer):
            raise self._not_kept(f"Part of {self._where(file.name)}")

    async def aclose(self) -> None:
        self._hub.close()
        self._workers.close()
        await self._disk.aclose()

    def sha256_of(self, name: str) -> str | None:
        """The digest that the Hub listed for a file. It lists them for large files only."""
        digest = self._links[name].content.digest if name in self._links else ""
        return digest if len(digest) == 64 else None

    async def go_offline(self, *, needs_weights: bool) -> str | None:
        """Use the caches alone, and return the commit that they have for this revision.

        It returns None if they lack the revision, or if another commit is pinned already.
        """
        commit, record = await self._workers.run_detached(lambda: self._find_offline(needs_weights))
        if commit is None or self.commit not in (None, commit):
            return None
        self.offline = True
        self.record = record or self.record
        await self._use_commit(commit)
        return commit

    def _find_offline(self, needs_weights: bool) -> tuple[str | None, OfflineRecord | None]:
        """Choose between the Hub cache's commit and the disk cache's, which may differ."""
        record = self.record.saved_in(CacheFolder(self._cache_dir))
        snapshots = self._hub_cache.snapshots(self._revision)
        needed = set(filter(is_weight_file, record.present)) if record else set()
        for snapshot in snapshots:
            weights = weight_files_in(snapshot / self._prefix)
            if weights and weights >= needed and not (record and record.commit == snapshot.name):
                return snapshot.name, None
        if record:
            return record.commit, record
        return (snapshots[0].name if snapshots and not needs_weights else None), None

    async def _pin(self) -> str:
        """Return the commit that is read. The first call fixes it, and finds it in the caches."""
        async with self._pinning:
            if self.commit is None and self.offline:
                await self.go_offline(needs_weights=False)
            elif self.commit is None:
                commit = await self._find_commit()
                await self._use_commit(commit)
                self.record.commit = commit
            if self.commit is None:
                raise StoreError(
                    f"{self.repo} is not in the Hub cache, and HF_HUB_OFFLINE or local_files_only "
                    "forbids the network. Unset it, give a folder, or first run "
                    f"`hf download {self.repo}`. The main model can also run offline after one "
                    "run online with a disk_cache that holds the whole model."
                )
            return self.commit

    async def _use_commit(self, commit: str) -> None:
        find_snapshots = partial(self._hub_cache.snapshots, commit)
        self._snapshots = await self._workers.run_detached(find_snapshots)
        self.commit = commit

    async def _find_commit(self) -> str:
        """The commit that the revision stands for now."""
        if COMMIT.fullmatch(self._revision):
            return self._revision
        reply = await self._hub.head(self._address("config.json", self._revision))
        commit = reply.headers.get("X-Repo-Commit", "")
        if COMMIT.fullmatch(commit):
            return commit
        if reply.ok or reply.location or reply.status == 404:
            commit, _ = await self._describe(self._revision)
            return commit
        raise self._explain(reply, self.repo)

    async def _find_in_snapshots(self, name: str) -> FileInfo | None:
        for snapshot in self._snapshots:
            with contextlib.suppress(MissingFileError):
                return self._use(name, await self._disk.stat(str(snapshot / self._prefix / name)))
        return None

    async def _find_by_content(self, name: str, commit: str) -> FileInfo:
        """Learn what a file holds, and look for the same bytes under an earlier commit."""
        known = self._recall(name) if self.offline else await self._resolve(name, commit)
        content = Content(known.size, known.digest, known.xet_hash)
        copies = [Path(known.copy)] if known.copy else []
        for path in [*self._hub_cache.blobs(content), *copies]:
            if stored := await self._stat_of_size(path, content.size):
                return self._use(name, stored, former_version=commit)
        # By its content, so that the disk cache too outlasts a commit that changes other files.
        return FileWithAlias(name, content.size, content.digest or commit, commit)

    async def _resolve(self, name: str, commit: str) -> RecordedFile:
        try:
            link = await self._hub.resolve(self._address(name, commit), self._where(name))
        except MissingFileError:
            self.record.files[name] = None
            raise
        self._links[name] = link
        content = link.content
        copy = await self._find_copy(name, content)
        known = RecordedFile(content.size, content.digest, content.xet_hash, copy)
        self.record.files[name] = known
        return known

    async def _find_copy(self, name: str, content: Content) -> str:
        """The path of a weight file in a cache without blobs, if the Hub says it is the same."""
        if not (content.digest and is_weight_file(name)):
            return ""
        find_copies = partial(self._hub_cache.copies, self._prefix + name)
        for commit, path in await self._workers.run_detached(find_copies):
            if await self._stat_of_size(path, content.size):
                with contextlib.suppress(StoreError):  # The history may have been rewritten.
                    then = await self._hub.resolve(self._address(name, commit), self._where(name))
                    if then.content.digest == content.digest:
                        return str(path)
        return ""

    def _recall(self, name: str) -> RecordedFile:
        """What the Hub said of a file in the run that made the record."""
        if known := self.record.files.get(name):
            return known
        if name in (self.record.listing or ()):  # Passing it over might change the results.
            raise self._not_kept(self._where(name))
        raise MissingFileError(
            f"{self._where(name)} is not in the Hub cache, and the Hub is offline."
        )

    async def _stat_of_size(self, path: Path, size: int) -> FileInfo | None:
        with contextlib.suppress(MissingFileError, DeniedError):
            stored = await self._disk.stat(str(path))
            return stored if stored.size == size else None
        return None

    def _use(self, name: str, stored: FileInfo, former_version: str = "") -> FileInfo:
        """Have reads of this name go to a file of the Hub cache."""
        assert isinstance(stored, FileWithAlias)
        file = replace(stored, name=name, former_version=former_version or stored.former_version)
        self._on_disk[file] = stored
        return file

    async def _list_snapshots(self) -> builtins.list[str]:
        names = []
        for snapshot in self._snapshots:
            async with contextlib.aclosing(LocalStore(snapshot / self._prefix)) as store:
                names += await store.list()
        return names

    async def _describe(self, revision: str) -> tuple[str, builtins.list[str]]:
        """A revision's commit and file names."""
        path = f"api/models/{self.repo}/revision/{quote(revision, safe='')}"
        reply = await self._hub.get(f"{self._hub.endpoint}/{path}")
        if not reply.ok:
            raise self._explain(reply, None)
        with contextlib.suppress(ValueError, KeyError, TypeError):
            info = json.loads(reply.body)
            if COMMIT.fullmatch(info["sha"]):
                return info["sha"], [file["rfilename"] for file in info.get("siblings", [])]
        raise self._hub.not_a_hub()

    def _address(self, name: str, revision: str) -> str:
        path = f"{self.repo}/resolve/{quote(revision, safe='')}/{quote(self._prefix + name)}"
        return f"{self._hub.endpoint}/{path}"

    def _where(self, name: str) -> str:
        return f"{self.repo}/{self._prefix}{name}"

    def _not_kept(self, what: str) -> StoreError:
        return StoreError(
            f"{what} is in neither the Hub cache nor the disk cache, and the Hub is offline. Pass "
            "the disk_cache and cache_dir that filled the cache. If you did, make this call once "
            f"online, or run `hf download {self.repo}`."
        )

    def _explain(self, reply: Reply, where: str | None) -> Exception:
        """The error for a failed reply. `where` is None if it was about the whole repository."""
        code = reply.headers["X-Error-Code"]
        if code == "GatedRepo":
            return DeniedError(
                f"{self.repo} is gated. Accept its terms at {redact(self._hub.endpoint)}/"
                f"{self.repo}, then {LOG_IN}."
            )
        if code == "RevisionNotFound":
            return StoreError(
                f"{self.repo} has no revision {self._revision!r}. Give a branch, a tag or a commit."
            )
        if code == "RepoNotFound" or reply.status == 401 or (reply.status == 404 and not where):
            at = "" if self._revision == "main" else f" at revision {self._revision!r}"
            return DeniedError(
                f"{self.repo} was not found{at}, as a folder or on the Hub. "
                f"Check the name. If the repository is private, {LOG_IN}."
            )
        return reply.error(where or self.repo)
