"""One store for each kind of place. Start with `local.py`, the simplest."""
