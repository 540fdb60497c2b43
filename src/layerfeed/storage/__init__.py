"""Stores: where the bytes of a checkpoint's files come from. It imports no torch.

Start with `protocol.py`, which says what a store is. `registry.py` picks one for a source,
`backends/` holds those that are built in, and `loop.py` runs one on a thread of its own.
"""

from layerfeed.common.errors import TransientError
from layerfeed.storage.protocol import FileInfo, Store
from layerfeed.storage.registry import register_store

__all__ = ["FileInfo", "Store", "TransientError", "register_store"]
