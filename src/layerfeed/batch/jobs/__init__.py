"""Resumable jobs over files in OpenAI's Batch format. Start with `job.py`.

A job takes lines from `input.py`, which reads those of `input_files.py`. It turns them into rows
and results with `openai.py`, and saves the results with `output.py`. `reasons.py` counts errors.
`old_prompts.py` tells whether an output that an earlier release began can resume.
"""
