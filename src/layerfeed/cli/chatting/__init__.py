"""The parts of `layerfeed chat`. Start with `session.py`."""
