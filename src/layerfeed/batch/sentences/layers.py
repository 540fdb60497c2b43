"""The modules that change a pooled vector. They are small, and run on the CPU in float32."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.batch.sentences.files import Fields, SentenceFiles, damaged, not_reproduced
from layerfeed.checkpoint.sentence_files import MODULE_SETTINGS, MODULE_WEIGHTS

_VECTOR = "sentence_embedding"
# The classes of torch.nn that take no argument and have no weight. A file's name is never imported.
_ACTIVATIONS = (
    *("Identity", "Tanh", "ReLU", "ReLU6", "LeakyReLU", "GELU", "SiLU", "Mish", "Sigmoid"),
    *("ELU", "SELU", "CELU", "Softplus", "Softsign", "Hardtanh", "Hardswish", "Hardsigmoid"),
)


@dataclass(frozen=True)
class Layer:
    """A function of a batch of vectors, and the width of those that it returns."""

    apply: Callable[[Tensor], Tensor]
    width: int


def normalize(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, dim=-1)


def read_layer(files: SentenceFiles, kind: str, folder: str, width: int) -> Layer:
    """The module of this `kind` in a folder, which is given vectors of this width."""
    fields = files.fields(f"{folder}/{MODULE_SETTINGS}", required=kind == "Dense")
    fields.require("module_input_name", _VECTOR)
    fields.require("module_output_name", _VECTOR)
    if kind == "Normalize":
        return Layer(normalize, width)
    if kind == "Dense":
        return _dense(fields, _Weights(files, folder), width)
    if kind == "LayerNorm":
        return _layer_norm(_Weights(files, folder), width)
    raise not_reproduced(f"a {kind} module after the pooling")


class _Weights:
    """The tensors of one module."""

    def __init__(self, files: SentenceFiles, folder: str) -> None:
        self._name = f"{folder}/{MODULE_WEIGHTS}"
        self._tensors = files.tensors(self._name)

    def take(self, key: str, *shape: int) -> Tensor:
        tensor = self._tensors.get(key)
        if tensor is None or tensor.shape != shape:
            raise damaged(self._name, f"it has no {key} of the shape {list(shape)}")
        return tensor


def _dense(fields: Fields, weights: _Weights, width: int) -> Layer:
    outputs = fields.count("out_features")
    weight = weights.take("linear.weight", outputs, width)
    bias = weights.take("linear.bias", outputs) if fields.get("bias", True) else None
    activation = _activation(fields)
    has_residual = fields.get("use_residual", False)
    shortcut = None
    if has_residual and outputs != width:
        shortcut = weights.take("residual.weight", outputs, width)

    def dense(vectors: Tensor) -> Tensor:
        changed: Tensor = activation(functional.linear(vectors, weight, bias))
        if not has_residual:
            return changed
        return changed + (vectors if shortcut is None else functional.linear(vectors, shortcut))

    return Layer(dense, outputs)


def _activation(fields: Fields) -> torch.nn.Module:
    path = fields.get("activation_function", "torch.nn.Tanh")
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise not_reproduced(f"the activation {path!r:.80} in {fields.name}")
    activation: torch.nn.Module = getattr(torch.nn, name)()
    return activation


def _layer_norm(weights: _Weights, width: int) -> Layer:
    weight = weights.take("norm.weight", width)
    bias = weights.take("norm.bias", width)
    return Layer(lambda vectors: functional.layer_norm(vectors, (width,), weight, bias), width)
