"""Pricing a batch job before its model is open. Start with `price.py`.

It adds up the passes of `passes.py`, the bytes of `reads.py` and the computing of `pass_timer.py`.
`device_share.py` weighs the same passes to choose a GPU's budget for a batch.
"""
