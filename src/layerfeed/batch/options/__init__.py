"""From a caller's options to rows, for Python, files and Ray alike. Start with `asked.py`."""
