"""Writing a smaller, lossy copy of a checkpoint as it streams by. Start with `job.py`."""
