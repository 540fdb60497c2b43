"""Resumable jobs over files in OpenAI's Batch format. Start with `job.py`.

A job takes lines from `input.py`, turns them into rows and results with `openai.py`, and saves the
results with `output.py`.
"""
