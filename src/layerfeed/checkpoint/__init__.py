"""From the names of tensors to ranges of bytes. It imports no torch.

Start with `source.py`, which opens a checkpoint and reads its bytes. `index.py` finds its tensors,
and `side_files.py` fetches its config and tokenizer.
"""
