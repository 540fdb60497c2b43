"""The command line: parsing and printing, with a file for each command. Start with `main.py`."""
