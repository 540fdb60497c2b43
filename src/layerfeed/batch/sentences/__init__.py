"""What sentence-transformers does before and after a model. Start with `recipe.py`.

`texts.py` makes the tokens, `pooling.py` makes one vector of their states, and `layers.py` changes
that vector.
"""
