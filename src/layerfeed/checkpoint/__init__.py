"""From the names of tensors to ranges of bytes. It imports no torch. Start with `source.py`."""
