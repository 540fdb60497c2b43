"""Stores: where the bytes of a checkpoint come from."""

from layerfeed.common.errors import TransientError
from layerfeed.storage.protocol import FileInfo, Store
from layerfeed.storage.registry import register_store

__all__ = ["FileInfo", "Store", "TransientError", "register_store"]
