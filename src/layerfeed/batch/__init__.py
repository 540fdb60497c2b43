"""Many prompts that share each read of the model. Start with `runner.py`.

`tokens/` turns what users give into tokens, and new tokens into a reply.
`generation.py` and `scoring.py` turn prompts into rows, and say what to do with a few of them.
`admission.py` groups the rows into micro-batches that fit in memory, and the runner runs those.
"""
