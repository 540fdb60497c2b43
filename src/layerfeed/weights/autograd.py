"""The autograd mode in which weights are made."""

import torch


class untracked:
    """Make ordinary tensors that have no history, whatever mode the caller is in.

    A weight may outlast the call that made it, and one made in inference mode could then be
    neither changed nor viewed as a parameter. This is entered for every operation on a weight, and
    a class costs less than a generator.
    """

    def __enter__(self) -> None:
        self._ordinary = torch.inference_mode(False)
        self._ordinary.__enter__()
        torch.set_grad_enabled(False)  # Leaving the inference mode restores this too.

    def __exit__(self, *_: object) -> None:
        self._ordinary.__exit__(None, None, None)
