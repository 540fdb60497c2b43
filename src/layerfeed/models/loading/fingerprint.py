"""Which model this is, whatever machine, store or budget it is opened with."""

import hashlib
import heapq
import json
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from layerfeed.checkpoint.index import Checkpoint
from layerfeed.models.loading.adapter import Adapter
from layerfeed.pipeline.reader import Reader, fetch
from layerfeed.storage.extents import Extent

# Stored batch output depends on these, and on all that `digest` hashes.
_TENSORS, _BYTES = 64, 1024


@dataclass(frozen=True)
class Fingerprint:
    config: dict[str, Any]
    samples: list[Extent]
    adapter: bytes

    @classmethod
    def of(
        cls, config: dict[str, Any], checkpoint: Checkpoint, adapter: Adapter | None
    ) -> "Fingerprint":
        def shuffled(name: str) -> tuple[int, str]:
            return zlib.crc32(name.encode("utf-8", "replace")), name

        names = heapq.nsmallest(_TENSORS, checkpoint.tensors, key=shuffled)
        extents = [checkpoint.tensors[name].extent for name in names]
        samples = [extent._replace(size=min(extent.size, _BYTES)) for extent in extents]
        return cls(config, samples, _digest_of(adapter) if adapter else b"")

    def digest(self, reader: Reader) -> bytes:
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        loaded = fetch(reader, self.samples)
        for extent in self.samples:
            digest.update(loaded.bytes_of(extent).numpy().tobytes())
        digest.update(self.adapter)
        return digest.digest()


def _digest_of(adapter: Adapter) -> bytes:
    digest = hashlib.sha256(json.dumps(adapter.scaling, sort_keys=True).encode())
    for name, tensor in sorted(adapter.tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.flatten().view(torch.uint8)[:_BYTES].numpy().tobytes())
    return digest.digest()
