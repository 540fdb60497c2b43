"""Many prompts that share each read of the model. Start with `runner.py`.

`generation.py`, `scoring.py` and `embedding.py` turn prompts into rows, with `options/` and
`tokens/`. The runner gives those to one of the `engines/`, which keep within what `memory/` finds.
`decoding/` chooses each row's tokens, and `jobs/` runs files of requests and tables.
"""
