"""How a job saves its work, and finds it again. Start with `results.py`.

A local file of results grows row by row, in `appended.py`. Any other output is written whole by
`joined.py`, from rows that wait in `parts.py` or `journal.py`. `tally.py` knows which rows are
saved, and `reasons.py` why some failed. `tokens.py` saves the rows that are still running.
"""
