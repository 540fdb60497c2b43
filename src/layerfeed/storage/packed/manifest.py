"""The table of contents of a packed checkpoint. docs/formats.md specifies it."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

import xxhash

from layerfeed.common.errors import CheckpointError
from layerfeed.storage.files import check_relative

MANIFEST = "layerfeed-pack.json"
FORMAT = "layerfeed-pack"
VERSION = 1
REPAIR = "Copy it again, or run the `layerfeed pack` command that made this copy, which repairs it."


@dataclass(frozen=True)
class PartEntry:
    """One stored file, which holds a stretch of an original file. `table` is its frame index."""

    name: str
    size: int
    raw_size: int
    frames: int
    table_checksum: str
    raw_checksum: str


@dataclass(frozen=True)
class PackedEntry:
    """An original file that was compressed, as its parts in order."""

    parts: list[PartEntry]


@dataclass(frozen=True)
class PlainEntry:
    """A small file that was copied as it is."""

    size: int
    checksum: str

    @classmethod
    def of(cls, data: bytes) -> "PlainEntry":
        return cls(len(data), xxhash.xxh3_64_hexdigest(data))


Entry = TypeVar("Entry", PartEntry, PlainEntry)


@dataclass(frozen=True)
class Manifest:
    """The files of a packed copy. `source` is a digest of the originals' names and versions."""

    source: str
    packed: dict[str, PackedEntry]
    plain: dict[str, PlainEntry]

    @property
    def parts(self) -> list[PartEntry]:
        return [part for entry in self.packed.values() for part in entry.parts]

    def digest(self) -> str:
        """A digest that changes with the content, as `source` does only if files have versions."""
        return _checksum_of(asdict(self))

    def to_bytes(self) -> bytes:
        body = asdict(self)
        document = {"format": FORMAT, "version": VERSION, **body}
        document["checksum"] = _checksum_of(body)
        return json.dumps(document, indent=1).encode()

    @classmethod
    def parse(cls, document: dict[str, Any], label: str) -> "Manifest":
        """Check and read the manifest's JSON. `label` names the copy in errors."""
        version = document.get("version")
        if document.get("format") == FORMAT and isinstance(version, int) and version > VERSION:
            raise CheckpointError(
                f"{label} is packed in format version {version}, and this layerfeed reads version "
                f"{VERSION}. Upgrade layerfeed."
            )
        try:
            body = {key: document[key] for key in ("source", "packed", "plain")}
            if (document["format"], document["version"]) != (FORMAT, VERSION):
                raise ValueError
            if document["checksum"] != _checksum_of(body):
                raise ValueError
            packed = {
                name: PackedEntry([_known(PartEntry, part) for part in about["parts"]])
                for name, about in body["packed"].items()
            }
            plain = {name: _known(PlainEntry, about) for name, about in body["plain"].items()}
        except (KeyError, TypeError, ValueError, AttributeError):
            raise CheckpointError(
                f"{MANIFEST} of {label} is damaged. Copy it again, or pack to a new place."
            ) from None
        manifest = cls(body["source"], packed, plain)
        for name in (*packed, *plain, *(part.name for part in manifest.parts)):
            check_relative(name, MANIFEST)
        return manifest


def _known(kind: type[Entry], document: dict[str, Any]) -> Entry:
    """Build an entry from the keys that this release knows. Later releases may add others."""
    return kind(**{field.name: document[field.name] for field in fields(kind)})


def _checksum_of(body: dict[str, Any]) -> str:
    canonical = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()
