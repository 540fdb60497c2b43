"""What an open model holds, and what it does differently. Start with `runtime.py`."""
