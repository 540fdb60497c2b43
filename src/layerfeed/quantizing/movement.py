"""How far quantizing has moved the weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Movement:
    """The sums of the squared changes and weights, and the matrix that fared worst."""

    changes: float = 0.0
    weights: float = 0.0
    worst_name: str = ""
    worst_share: float = 0.0

    @property
    def share(self) -> float:
        """The root mean square of the changes, over that of the weights."""
        return math.sqrt(self.changes / self.weights) if self.weights else 0.0

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.changes + self.weights)

    def compare(self, weights: Tensor, rounded: Tensor) -> None:
        self.weights += torch.linalg.vector_norm(weights).item() ** 2
        self.changes += torch.linalg.vector_norm(rounded.sub_(weights)).item() ** 2

    def add_matrix(self, name: str, matrix: "Movement") -> None:
        self.add(Movement(matrix.changes, matrix.weights, name, matrix.share))

    def add(self, other: "Movement") -> None:
        self.changes += other.changes
        self.weights += other.weights
        if other.worst_share >= self.worst_share and other.worst_name:
            self.worst_name = other.worst_name
            self.worst_share = other.worst_share
