"""Llama 4's experts, which are given every token, with zeros for those that did not pick them.

They have no biases, so zeros come out as zeros, and those rows and experts can be left out.
"""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from layerfeed.models.compat import ExpertsLayout
from layerfeed.models.experts.summing import run_expert


class MaskedStates:
    """The input of a layer of `count` experts, and the picks that it shows."""

    def __init__(self, states: Tensor, count: int) -> None:
        self._states = states.reshape(count, -1, states.shape[-1])
        self._is_picked = self._states.any(dim=-1).bool()

    def picks(self, usual: int) -> Tensor:
        """A row for each token. Where it has fewer picks, the number of experts stands for none."""
        count = len(self._states)
        numbers = torch.arange(count, device=self._states.device)
        ranked = numbers.where(self._is_picked.T, count).sort(dim=1).values
        most = max(self._is_picked.sum(dim=0).tolist(), default=0)
        return ranked[:, : max(usual, most)]

    def picked_rows(self) -> dict[int, Tensor]:
        """For each expert that has any, its rows among those of all experts, one after another."""
        places = self._is_picked.flatten().nonzero()[:, 0]
        rows = places.split(self._is_picked.sum(dim=1).tolist())
        return {number: its_rows for number, its_rows in enumerate(rows) if len(its_rows)}

    def run(
        self,
        module: torch.nn.Module,
        layout: ExpertsLayout,
        numbers: Collection[int],
        choose: Callable[[Collection[int]], int],
        *,
        exact: bool,
    ) -> Tensor:
        """The layer's output, from the experts with these numbers. `choose` says which is next.

        transformers gives quantized experts linear layers of their own, which may round their
        inputs. With `exact`, each gets all the rows, as it does there.
        """
        output = torch.zeros_like(self._states)
        takes_all_rows = exact or self._states.shape[1] == 1
        to_compute = dict.fromkeys(sorted(numbers))
        while to_compute:
            number = choose(to_compute)
            del to_compute[number]
            rows = slice(None) if takes_all_rows else self._is_picked[number].nonzero()[:, 0]
            result = run_expert(module, layout, number, self._states[number, rows], as_layers=True)
            output[number, rows] = result.to(output.dtype)
        return output.flatten(0, 1)
