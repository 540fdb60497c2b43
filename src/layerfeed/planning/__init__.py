"""Estimating a run before it starts. Start with `estimate.py`."""
