"""Many prompts that share each read of the model. Start with `engine.py`, and then `runner.py`.

`generation.py`, `scoring.py` and `embedding.py` turn prompts into rows, with `tokens/`.
`paged/` and `threaded/` are the two engines that run rows, within the room that `memory/` finds.
`replies/` writes a reply token by token, and `jobs/` runs files of requests.
"""
