"""Layers of experts, and the functions that lead to C++ extensions."""

import dataclasses
import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig

from layerfeed.models.compat.lookup import Method, hf_hook

_SPARING_EXPERTS = "Keeping a batch from copying experts on the GPU"
EXPERTS_KERNEL = hf_hook("config._experts_implementation", _SPARING_EXPERTS)
EXPERTS_FUNCTIONS = hf_hook("integrations.moe.ALL_EXPERTS_FUNCTIONS", _SPARING_EXPERTS)
EXPERTS_DECORATOR = hf_hook(
    "integrations.moe.use_experts_implementation", "Reading only the experts that are picked"
)
ROUTING = hf_hook("top_k_index", "Reading the picked experts ahead")
EXPERTS_LAYOUT = tuple(
    hf_hook(name, "Computing experts as they arrive")
    for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate")
)
_UNROUTED_EXPERTS = "transformers.models.llama4.modeling_llama4.Llama4TextExperts"

# Model code hands weights through these to causal-conv1d, mamba-ssm and RWKV's kernel. One that
# is not listed makes the model raise, with `extensions.explain_missing_address`.
EXTENSION_ENTRY_POINTS = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba2_split_conv1d_scan_combined",
    "mamba_inner_fn",
    "mamba_selective_scan",
    "rwkv_linear_attention",
    # A repository's own code imports these from mamba-ssm.
    "mamba_split_conv1d_scan_combined",
    "selective_scan_fn",
)


def expert_modules(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The layers of experts that `use_experts_implementation` has decorated, or Llama 4's."""
    found = {
        name: each
        for name, each in model.named_modules()
        if _is_decorated(each) or takes_masked_states(each)
    }
    parameters = model.named_parameters()
    if not found and any("expert" in name and each.ndim == 3 for name, each in parameters):
        # Either this mixture does without the decorator, or its marks have changed.
        decorate = EXPERTS_DECORATOR.find_or_warn(transformers)
        if decorate and not _marks_experts(decorate):
            EXPERTS_DECORATOR.warn()
    return found


def _is_decorated(module: torch.nn.Module) -> bool:
    return hasattr(module, "is_concatenated") and hasattr(module.forward, "__wrapped__")


def takes_masked_states(module: torch.nn.Module) -> bool:
    """Whether it is Llama 4's layer of experts, which is not told the picks.

    It gets a copy of all tokens for each expert, with zeros for those that did not pick it.
    """
    kind = type(module)
    if f"{kind.__module__}.{kind.__name__}" != _UNROUTED_EXPERTS or _is_decorated(module):
        return False
    names = {name for name, _ in module.named_parameters()}
    takes_one = len(inspect.signature(kind.forward).parameters) == 2
    if takes_one and names == {"gate_up_proj", "down_proj"} and hasattr(module, "act_fn"):
        return True
    hf_hook(kind.__name__, EXPERTS_DECORATOR.feature).warn()
    return False


def _marks_experts(decorate: Method) -> bool:
    class Experts(torch.nn.Module):
        def __init__(self, config: PreTrainedConfig) -> None:
            super().__init__()

        def forward(self) -> None: ...

    try:
        return _is_decorated(decorate(Experts)(PreTrainedConfig()))
    except (AttributeError, TypeError):
        return False


def eager_experts(module: torch.nn.Module) -> Method:
    """The layer's own `forward`, which touches one picked expert at a time."""
    return functools.partial(inspect.unwrap(type(module).forward), module)


def picked_experts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """The experts that a call of the layer will use. Its first integer tensor is the routing."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor) and not value.is_floating_point():
            numbers: list[int] = value.unique().tolist()
            return numbers
    ROUTING.warn()
    return []


@dataclass(frozen=True)
class ExpertsLayout:
    """How transformers' shared kernels compute an expert: two products with a step between.

    `products` has the names of each one's weight and bias.
    """

    products: tuple[tuple[str, str | None], ...]
    between: Method
    is_transposed: bool


def experts_layout(module: torch.nn.Module) -> ExpertsLayout | None:
    """The layer's layout. None if its experts do more than that, or if it is not known."""
    if takes_masked_states(module):
        plain = (("gate_up_proj", None), ("down_proj", None))
        return ExpertsLayout(plain, functools.partial(_gate_halves, module), is_transposed=True)
    marks = [hook.find_or_warn(module) for hook in EXPERTS_LAYOUT]
    if None in marks or getattr(module, "has_post_expert_norm", False):
        return None
    # Some keep their products or their sum in float32, which only their eager code tells.
    if {"float", "float32"} & set(inspect.unwrap(type(module).forward).__code__.co_names):
        return None
    has_gate, has_bias, is_transposed, apply_gate = marks
    names = ("gate_up_proj" if has_gate else "up_proj", "down_proj")
    products = tuple((name, f"{name}_bias" if has_bias else None) for name in names)
    between = apply_gate if has_gate else getattr(module, "act_fn", None)
    if not (between and all(hasattr(module, name) for pair in products for name in pair if name)):
        return None
    return ExpertsLayout(products, between, is_transposed)


def _gate_halves(module: Any, gate_up: torch.Tensor) -> Any:
    gate, up = gate_up.chunk(2, dim=-1)
    return up * module.act_fn(gate)


@dataclass(frozen=True)
class FusedForm:
    """How a layer keeps its experts. Unless it `is_concatenated`, gate and up take turns."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool


def fused_form(module: torch.nn.Module) -> FusedForm | None:
    """The form of one of the `expert_modules`. None if its marks have changed."""
    if takes_masked_states(module):
        return FusedForm(has_gate=True, has_bias=False, is_transposed=True, is_concatenated=True)
    marks = {
        field.name: getattr(module, field.name, None) for field in dataclasses.fields(FusedForm)
    }
    if None in marks.values():
        return None
    return FusedForm(**{name: bool(mark) for name, mark in marks.items()})


def experts_without_copies(module: torch.nn.Module) -> Method | None:
    """A `forward` that copies no expert, for a layer whose kernel transformers picks by itself.

    It is None if the user chose another kernel, or if there is no choice.
    """
    if takes_masked_states(module):
        return None
    if EXPERTS_KERNEL.find_or_warn(module) not in ("auto", "grouped_mm"):
        return None
    kernels = EXPERTS_FUNCTIONS.find(transformers) or {}
    if "grouped_mm" not in kernels:
        EXPERTS_FUNCTIONS.warn()
        return None
    return functools.partial(kernels["grouped_mm"], module)
