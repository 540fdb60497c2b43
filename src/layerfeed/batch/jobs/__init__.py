"""Resumable jobs over files of requests, and over tables. Start with `job.py`.

`request_job.py` takes lines from `input.py`, which reads those of `input_files.py`, and turns them
into rows and results with `openai.py`. `tables/` does the same for a table.
`flight.py` follows the requests that are running, and `meter.py` counts their tokens. `output.py`
opens one of the outputs in `saving/`. `old_prompts.py` tells whether an output that an earlier
release began can resume.
"""
