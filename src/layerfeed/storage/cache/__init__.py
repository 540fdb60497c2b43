"""The disk cache for remote weights. Start with `disk_cache.py`."""
