"""The table of contents of a packed checkpoint. docs/formats.md specifies it."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any

from layerfeed._errors import CheckpointError
from layerfeed.storage._checkpoint import check_relative

MANIFEST = "layerfeed-pack.json"
FORMAT, VERSION = "layerfeed-pack", 1


@dataclass(frozen=True)
class PartEntry:
    name: str
    size: int
    raw_size: int
    frames: int
    table_checksum: str


@dataclass(frozen=True)
class PlainEntry:
    size: int
    checksum: str


@dataclass(frozen=True)
class Manifest:
    source: str
    packed: dict[str, list[PartEntry]]
    plain: dict[str, PlainEntry]

    def to_bytes(self) -> bytes:
        body = asdict(self)
        table = {"format": FORMAT, "version": VERSION, **body, "checksum": _checksum_of(body)}
        return json.dumps(table, indent=1).encode()

    @classmethod
    def parse(cls, table: dict[str, Any], label: str) -> "Manifest":
        version = table.get("version")
        if table.get("format") == FORMAT and version not in (None, VERSION):
            raise CheckpointError(
                f"{label} is packed in format version {version}, and this layerfeed reads version "
                f"{VERSION}. Upgrade layerfeed."
            )
        try:
            body = {key: table[key] for key in ("source", "packed", "plain")}
            if (table["format"], table["version"]) != (FORMAT, VERSION):
                raise ValueError
            if table["checksum"] != _checksum_of(body):
                raise ValueError
            manifest = cls(
                body["source"],
                {name: [PartEntry(**p) for p in parts] for name, parts in body["packed"].items()},
                {name: PlainEntry(**about) for name, about in body["plain"].items()},
            )
        except (KeyError, TypeError, ValueError, AttributeError):
            raise CheckpointError(
                f"{MANIFEST} of {label} is damaged. Copy it again, or pack the model again."
            ) from None
        part_names = [part.name for parts in manifest.packed.values() for part in parts]
        for name in (*manifest.packed, *manifest.plain, *part_names):
            check_relative(name, MANIFEST)
        return manifest


def _checksum_of(body: dict[str, Any]) -> str:
    return hashlib.sha256(
        json.dumps(body, sort_keys=True, separators=(",", ":")).encode()
    ).hexdigest()
