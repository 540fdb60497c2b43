"""Stores: where the bytes of a checkpoint come from."""

from layerfeed._errors import TransientError
from layerfeed.storage._protocol import FileInfo, Store
from layerfeed.storage._registry import register_store

__all__ = ["FileInfo", "Store", "TransientError", "register_store"]
