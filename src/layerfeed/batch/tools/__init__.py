"""Tools that a model may call, and its calls of them. Start with `offer.py`.

`offer.py` checks what a request offers. `formats.py` knows how each family of models writes a call,
with `arguments.py` for the ways to write its arguments, and `reader.py` finds the calls in a reply.
"""
