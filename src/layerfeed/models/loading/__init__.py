"""From a checkpoint's files to a transformers model without data. Start with `skeleton.py`."""
