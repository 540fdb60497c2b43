"""The kinds of place that a destination can be. Start with `target.py`."""
