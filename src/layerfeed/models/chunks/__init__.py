"""Cutting the tokens of one pass into several calls of the model. Start with `shared_pass.py`.

`masks.py` keeps the masks and attention scores of those calls small, and `used_keys.py` their
copies of keys. `prefill.py` uses all that for `generate`, as the paged engine does for a batch.
"""
