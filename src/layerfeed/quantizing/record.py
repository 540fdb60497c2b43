"""The files in which a quantizing job notes what it has written. docs/formats.md specifies them."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from layerfeed.common.errors import OptionError
from layerfeed.quantizing.movement import Movement
from layerfeed.quantizing.shards import INDEX
from layerfeed.storage.destination import Destination

RECORD = "layerfeed-quantized.json"
RECEIPT_SUFFIX = ".done"
_VERSION = 1
_DAMAGE = (AttributeError, KeyError, TypeError, ValueError)


def digest_of(value: object) -> str:
    """That of some bytes, or of any other value as JSON."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:32]


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """It says that a shard was written to its end. `header` is a digest of the shard's."""

    size: int
    header: str
    movement: Movement

    @classmethod
    def parse(cls, found: dict[str, Any]) -> Self:
        sums = {field.name: found["movement"][field.name] for field in fields(Movement)}
        return cls(size=found["size"], header=found["header"], movement=Movement(**sums))

    @classmethod
    def at(cls, dest: Destination, shard: str) -> Self | None:
        """That of an unfinished copy. None if it is absent or damaged."""
        try:
            return cls.parse(_read(dest, shard + RECEIPT_SUFFIX))
        except _DAMAGE:
            return None

    def write(self, dest: Destination, shard: str) -> None:
        _write(dest, shard + RECEIPT_SUFFIX, asdict(self))


@dataclass(frozen=True, kw_only=True)
class Record:
    """A copy whose shards are all written.

    `files` has two digests for each small file: of its version in the source, and of its content.
    """

    job: str
    dtype: str
    quantization_config: dict[str, Any]
    shards: dict[str, Receipt]
    files: dict[str, list[str]]

    @classmethod
    def at(cls, dest: Destination) -> Self | None:
        """None if it is absent or damaged."""
        try:
            found = _read(dest, RECORD)
            found["shards"] = {name: Receipt.parse(each) for name, each in found["shards"].items()}
            return cls(**{field.name: found[field.name] for field in fields(cls)})
        except OptionError:
            raise
        except _DAMAGE:
            return None

    def write(self, dest: Destination) -> None:
        _write(dest, RECORD, asdict(self))

    def has_its_shards(self, dest: Destination) -> bool:
        sizes = {name: shard.size for name, shard in self.shards.items()}
        return sizes.items() <= dest.sizes.items() and INDEX in dest.sizes

    @property
    def movement(self) -> Movement:
        total = Movement()
        for shard in self.shards.values():
            total.add(shard.movement)
        return total


def _write(dest: Destination, name: str, content: dict[str, Any]) -> None:
    marked = {"format": "layerfeed-quantized", "version": _VERSION} | content
    dest.write(name, [json.dumps(marked, indent=1).encode()])


def _read(dest: Destination, name: str) -> dict[str, Any]:
    found: dict[str, Any] = json.loads(dest.read(name))
    if found["version"] != _VERSION:
        raise OptionError(
            f"{dest.label}/{name} has the version {found['version']}, which this release does not "
            "know. Upgrade layerfeed, or give another destination."
        )
    return found
