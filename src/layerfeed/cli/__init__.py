"""The command line: parsing and printing. Start with `main.py`.

Each command has a file with its `SUMMARY`, `EXAMPLE`, `add_arguments` and `run`. Those files import
the library inside their functions, since torch takes seconds to load and `--help` needs none of it.
"""
