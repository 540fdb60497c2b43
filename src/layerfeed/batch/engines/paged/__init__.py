"""The engine that owns the cache of keys and values. Start with `engine.py`.

The cache has a slot for each token. `slots.py` gives rows that begin alike the same slots, and
`store.py` holds what is in them. For each pass, `scheduler.py` chooses the rows, `planner.py`
chooses their tokens and cuts them into calls within `budget.py`, `bundles.py` lays out each call,
and `forward.py` runs them. `recurrence.py` plans for a model with recurrent layers. On a GPU,
`offload.py` and `spill.py` keep on the host what the device has no room for. For a server,
`retention.py` says what stays of ended rows, and `drafting.py` checks a draft's guesses.
"""
