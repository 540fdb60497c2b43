"""Resumable jobs over files in OpenAI's Batch format. Start with `openai.py`."""
