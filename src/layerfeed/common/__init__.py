"""What every other package needs: errors, sizes, progress and the timeline. It imports no torch.

Start with `errors.py`.
"""
