"""From a source, as the user wrote it, to a store."""

import os
import re
import stat
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import unquote

from layerfeed.common.errors import OptionError, StoreError
from layerfeed.storage.backends.local import LocalStore
from layerfeed.storage.location import SCHEME, Location
from layerfeed.storage.protocol import Store
from layerfeed.storage.urls import join, password_in, refuse_s3_keys, service_of

ENTRY_POINT_GROUP = "layerfeed.stores"
_URL_START = re.compile(rf"{SCHEME}(://|::.*://)")
_REPO = r"\w[\w.-]*(?:/\w[\w.-]*)?"
_HUB_URL = re.compile(rf"hf://(?:models/)?({_REPO})(?:@(refs/\w+/\w+|[^/]+))?(?:/(.*))?", re.ASCII)
_HUB_PAGE = re.compile(rf"https://(?:huggingface|hf)\.co/({_REPO})(?:/tree/([^/]+)(/.*)?)?/?")
_BUCKET_URL = re.compile(
    r"(?:hf://|https://(?:huggingface|hf)\.co/)buckets/(\w[\w.-]*/\w[\w.-]*)(/.*)?", re.ASCII
)
_factories: dict[str, Callable[..., Store]] = {}


def register_store(scheme: str, factory: Callable[..., Store]) -> None:
    """Open `scheme://…` sources with `factory(url, **storage_options)`.

    It replaces any store that the scheme had. A package can do the same with an entry point in the
    group `layerfeed.stores`, named after the scheme.
    """
    if not re.fullmatch(SCHEME, scheme):
        raise OptionError(f'{scheme!r} is not a URL scheme. Give the part before "://".')
    _factories[scheme.lower()] = factory


def open_store(location: Location) -> Store:
    """Open the store that serves a location. Call it on the event loop that will use the store."""
    source = os.fspath(location.source)
    refuse_s3_keys(source)
    steps = location.subfolder.replace("\\", "/").split("/")
    subfolder = "/".join(step for step in steps if step not in ("", "."))
    if _URL_START.match(source):
        return _open_url(location, source, subfolder)
    folder = Path(source).expanduser()
    could_be_repo = isinstance(location.source, str) and re.fullmatch(_REPO, source, re.ASCII)
    if could_be_repo and _kind_of(folder) is None:
        return _open_hub(location, source, None, subfolder)
    return _open_folder(folder / subfolder, source)


def _open_url(location: Location, url: str, subfolder: str) -> Store:
    """A store that the user registered for the scheme comes before those that are built in."""
    scheme = url.partition(":")[0].lower()
    url = scheme + url[len(scheme) :]
    _check_password(url)
    options = location.storage_options
    factory: Callable[..., Store] | None
    if _is_chained(url, scheme):
        factory = _built_in(service=None)
    else:
        factory = _factories.get(scheme) or _find_entry_point(scheme)
    if factory is None:
        if scheme == "file":
            return _open_folder(_folder_of(url) / subfolder, url)
        if hub := _match_hub(url):
            repo, revision, inside = hub.groups(default="")
            inside = "/".join(filter(None, [inside.strip("/"), subfolder]))
            return _open_hub(location, repo, unquote(revision), inside)
        factory = _open_bucket if _match_bucket(url) else _built_in(service_of(url))
        if url.startswith("hf://") or factory is _open_bucket:
            options = {**options, "token": _token_of(location)}
        if factory is _open_bucket:
            options = {**options, "offline": location.offline}
    if location.revision not in (None, "main"):
        raise OptionError(f"revision= is for Hub repositories, and {location} is not one. Drop it.")
    return factory(join(url, subfolder), **options)


def _check_password(url: str) -> None:
    """Refuse a password that a library would take for a host or a path, and then print."""
    password = password_in(url)
    if password and re.search("[/?#]", password):
        raise OptionError(
            "The URL holds a password that cannot be read from it. Percent-encode it."
        )


def _is_chained(url: str, scheme: str) -> bool:
    """Whether it is a chain of fsspec's, such as `zip://model::s3://bucket/model.zip`."""
    if "::" not in url.partition("?")[0]:
        return False
    return url.startswith(f"{scheme}::") or url.count("://") > 1


def _folder_of(file_url: str) -> Path:
    """People write a `file://` URL both with and without percent-encoding."""
    path = path_in(file_url, sys.platform)
    readings = [path, unquote(path)]
    if sys.platform == "win32" and re.match(r"[\w-][\w.-]*/", path):  # A server, or a subfolder.
        readings += [f"//{reading}" for reading in readings]
    folders = (Path(reading).expanduser() for reading in readings)
    return next((each for each in folders if _kind_of(each)), Path(readings[1]).expanduser())


def path_in(file_url: str, platform: str) -> str:
    """The path in a `file://` URL, still encoded. A drive letter loses the slash before it."""
    path = re.sub(r"^file://(?:localhost(?=/))?", "", file_url, flags=re.IGNORECASE)
    if platform == "win32":
        return re.sub(r"^/*([A-Z])(?::|%3A)", r"\1:", path, flags=re.IGNORECASE)
    return path


def _kind_of(path: Path) -> int | None:
    """The type of the file at a path, as `stat.S_IFMT` gives it, or None if there is none.

    A path that a mount fails to look up is taken for a folder, whose store will try again.
    """
    try:
        return stat.S_IFMT(path.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except OSError:
        return stat.S_IFDIR


def _match_hub(url: str) -> re.Match[str] | None:
    """Find the repository, revision and folder in an `hf://` URL or the address of a model page."""
    match = _HUB_URL.fullmatch(url) or _HUB_PAGE.fullmatch(url)
    if match and match[1].startswith(("datasets/", "spaces/", "buckets/")):
        return None
    return match


def _match_bucket(url: str) -> tuple[str, str] | None:
    """Find the bucket and the folder in an `hf://buckets` URL or the address of a bucket's page."""
    match = _BUCKET_URL.fullmatch(url)
    if not match:
        return None
    folder = match[2] or ""
    if not url.startswith("hf://"):
        folder = unquote(re.sub("^/(?:tree|resolve)(?=/|$)", "", folder.partition("?")[0]))
    return match[1], folder.strip("/")


def _built_in(service: str | None) -> Callable[..., Store]:
    """Our store for a service. Each is imported on first use, because its libraries are large."""
    if service == "s3":
        from layerfeed.storage.backends.clouds.s3 import S3Store

        return S3Store
    if service in ("http", "https"):
        from layerfeed.storage.backends.http import HttpStore

        return HttpStore
    if service == "gs":
        from layerfeed.storage.backends.clouds.gcs import GcsStore

        return GcsStore
    if service == "az":
        from layerfeed.storage.backends.clouds.azure import AzureStore

        return AzureStore
    from layerfeed.storage.backends.fsspec import FsspecStore

    return FsspecStore


def _find_entry_point(scheme: str) -> Callable[..., Store] | None:
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=scheme):
        try:
            factory: Callable[..., Store] = entry.load()
        except Exception as error:
            raise StoreError(
                f"The store {entry.value} for {scheme}:// failed to load: {error}. "
                "Reinstall or remove its package."
            ) from error
        return factory
    return None


def _open_folder(folder: Path, source: str) -> Store:
    if not source:
        raise OptionError("The source is empty. Give a folder, a Hub name or a URL.")
    kind = _kind_of(folder)
    if folder.suffix.lower() == ".gguf" and kind == stat.S_IFREG:
        raise StoreError(
            f"{folder} is a GGUF file, which cannot be streamed. Run it with llama.cpp, or give "
            "the model's safetensors checkpoint."
        )
    if kind == stat.S_IFREG:
        raise StoreError(f"{folder} is a file. Give the folder that holds config.json.")
    if kind != stat.S_IFDIR:
        raise StoreError(f"The folder {folder} does not exist. Give a folder, org/name or a URL.")
    return LocalStore(folder)


def _open_hub(location: Location, repo: str, revision: str | None, subfolder: str) -> Store:
    from layerfeed.storage.backends.hub.repository import HubStore

    if revision and location.revision not in (None, revision):
        raise OptionError(
            f"The source names revision {revision!r} but revision={location.revision!r}. Give one."
        )
    return HubStore(
        repo,
        revision=revision or location.revision,
        subfolder=subfolder,
        token=_token_of(location),
        endpoint=location.storage_options.get("endpoint"),
        offline=location.offline,
        cache_dir=location.cache_dir,
        label=str(location),
        for_offline_use=location.for_offline_use,
    )


def _open_bucket(
    url: str, *, token: str | bool | None, offline: bool, endpoint: str | None = None, **_: object
) -> Store:
    """The options that are ignored are those that tune `HfFileSystem`, which writes to buckets."""
    from layerfeed.storage.backends.hub.bucket import BucketStore

    found = _match_bucket(url)
    assert found
    return BucketStore(*found, token=token, endpoint=endpoint, offline=offline)


def _token_of(location: Location) -> str | bool | None:
    return location.storage_options.get("token") if location.token is None else location.token
