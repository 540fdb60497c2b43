"""The autograd mode in which weights are made."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """Make ordinary tensors that have no history, whatever mode the caller is in.

    A weight may outlast the call that made it, and one made in inference mode could then be
    neither changed nor viewed as a parameter.
    """
    with torch.inference_mode(False), torch.no_grad():
        yield
