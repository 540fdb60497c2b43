"""Reading only the experts that a mixture's routers pick. Start with `routing.py`.

`layers.py` finds the layers and their routers when the model opens. `summing.py` and `masked.py`
compute the picks, and `lookahead.py` guesses those of later layers with `router_copy.py`.
"""
