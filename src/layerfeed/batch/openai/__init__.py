"""The bodies of OpenAI's requests and responses, for files and the server alike.

Start with `completions.py`, which writes each reply with `choices.py`. `embeddings.py` is its like
for vectors, and `errors.py` says what went wrong.
"""
