"""Running rows with shared passes over the weights. Start with `interface.py`.

`choice.py` picks `paged/` where the model allows it, and otherwise `threaded/`. `thread.py`
steps either for a batch or a server.
"""
