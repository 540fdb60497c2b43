"""Writing a packed copy of a checkpoint. Start with `writer.py`."""
