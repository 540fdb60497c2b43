"""What some of a model's units hold."""

import torch

from layerfeed.pipeline.units import Unit, split_experts
from layerfeed.weights.partition import Partition
from layerfeed.weights.recipes.graph import Quantized, Stored, walk


def weights_in(partition: Partition, units: list[Unit]) -> list[torch.Tensor]:
    """Meta tensors for the weights that these units hold, with each expert as a matrix."""
    dense, experts = split_experts(units)
    dense_units = set(dense)
    weights = [
        weight.recipe.meta
        for weight, pieces in partition.pieces.items()
        if pieces[0].unit in dense_units
    ]
    return weights + [piece.recipe.meta[0] for piece in partition.pieces_in(set(experts))]


def packed_in(partition: Partition, units: list[Unit]) -> list[Quantized]:
    """The quantized matrices in these units that are multiplied by as they are stored."""
    return [block.recipe for piece in partition.pieces_in(units) for block in piece.blocks or ()]


def bfloat16_share(partition: Partition, units: list[Unit]) -> float:
    """The share of these units' bytes that the checkpoint stores in bfloat16."""
    nodes = [node for piece in partition.pieces_in(units) for node in walk(piece.recipe)]
    stored = [node.meta for node in nodes if isinstance(node, Stored)]
    in_bfloat16 = sum(meta.nbytes for meta in stored if meta.dtype == torch.bfloat16)
    return in_bfloat16 / max(1, sum(meta.nbytes for meta in stored))
