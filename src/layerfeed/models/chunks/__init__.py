"""Cutting the tokens of one pass into several calls of the model. Start with `shared_pass.py`.

`masks.py` keeps the masks and attention scores of those calls small. `prefill.py` uses both for
`generate`, and `batch/paged/` does so for a batch.
"""
