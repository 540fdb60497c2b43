"""Every use of the private or undocumented parts of transformers and PEFT.

Each has a contract test. A `Hook` is looked up when it is used, and if it is gone, the feature
that needs it says so.
"""

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import logging
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import (
    Cache,
    DynamicCache,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    StoppingCriteriaList,
)

from layerfeed.common.hooks import Hook

Method = Callable[..., Any]
_hook = functools.partial(Hook, "transformers")
_DRAFTS = "Decoding with a draft"


def _find_callable(hook: Hook, owner: object, *args: object, **kwargs: object) -> Method | None:
    """The function with these arguments bound, or None and a notice if it takes them no longer."""
    function = hook.find_or_warn(owner)
    if function is None:
        return None
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        hook.warn()
        return None
    return functools.partial(function, *args, **kwargs)


# Loading.

CLASS_FROM_CODE = _hook(
    "dynamic_module_utils.get_class_from_dynamic_module", "Running a repository's own code"
)
TIED_WEIGHTS = _hook("all_tied_weights_keys", "Checking a damaged checkpoint's tied weights")
_HIDING_THE_BAR = "Hiding transformers' bar for loading weights"
SET_BAR_HOOK = _hook("utils.logging.set_tqdm_hook", _HIDING_THE_BAR)
EMPTY_BAR = _hook("utils.logging.EmptyTqdm", _HIDING_THE_BAR)
_LOADER_LOG = "transformers.modeling_utils"
_MISLEADING = ("LOAD REPORT", "so we will NOT tie them")


def class_from_code(reference: str, folder: Path) -> type[PreTrainedModel]:
    """Import a model class that `auto_map` names, from the Python files in `folder`."""
    found: type[PreTrainedModel] = CLASS_FROM_CODE.require(transformers)(reference, folder)
    return found


def restore_moved_function() -> None:
    """Kimi K2's tokenizer imports `bytes_to_unicode` from where transformers 4 had it."""
    old = importlib.import_module("transformers.models.gpt2.tokenization_gpt2")
    new = importlib.import_module("transformers.convert_slow_tokenizer")
    if hasattr(new, "bytes_to_unicode"):
        vars(old).setdefault("bytes_to_unicode", new.bytes_to_unicode)


def tied_weights(model: PreTrainedModel) -> dict[str, str]:
    """For the name of each tied weight, that of the weight whose values it takes."""
    return dict(TIED_WEIGHTS.require(model))


@contextlib.contextmanager
def quiet_loading() -> Iterator[list[str]]:
    """Collect what `from_pretrained` logs, and hold back its bar and its report.

    Both would mislead, since no weight is being loaded.
    """
    messages: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        messages.append(text)
        return not any(phrase in text for phrase in _MISLEADING)

    with contextlib.ExitStack() as undo:
        logger = logging.getLogger(_LOADER_LOG)
        logger.addFilter(collect)
        undo.callback(logger.removeFilter, collect)
        set_hook = SET_BAR_HOOK.find_or_warn(transformers)
        empty_bar = EMPTY_BAR.find_or_warn(transformers)
        if set_hook and empty_bar:
            previous = set_hook(lambda _, args, kwargs: empty_bar(*args, **kwargs))
            undo.callback(set_hook, previous)
        yield messages


def failed_conversions(messages: list[str]) -> list[str]:
    """The tensors that the loader could not assemble. Only the report that it logs names them."""
    report = re.sub(r"\x1b\[\d+m", "", "\n".join(messages))
    return re.findall(r"^(\S+) *\| CONVERSION", report, re.MULTILINE)


# Attention and caches.

ATTENTION_BACKEND = _hook(
    "is_backend_compatible", "Padding prompts, splitting long ones and using a draft"
)
ATTENTION_KERNEL = _hook(
    "_attn_implementation", "Fitting batches and drafts to the attention kernel"
)
CACHE_ARGUMENT = _hook(
    "generation.GenerateDecoderOnlyOutput", "Splitting long prompts and using a draft"
)
FULL_LAYER = _hook("cache_utils.DynamicLayer", "Checking a tree of guesses")
SLIDING_LAYER = _hook("cache_utils.DynamicSlidingWindowLayer", FULL_LAYER.feature)
CACHED_STATES = tuple(_hook(name, FULL_LAYER.feature) for name in ("keys", "values"))
EAGER_ATTENTION = _hook("eager_attention_forward", "Computing eager attention a tile at a time")
_MERGING_STATES = "Decoding the rows of a model with recurrent layers together"
RECURRENT_LAYERS = tuple(
    _hook(f"cache_utils.{name}", _MERGING_STATES)
    for name in ("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "DummyLayer")
)
CROPPABLE = _hook("is_croppable", "Checking a chain of guesses")
_ROLLING_BACK = "Using a draft with recurrent layers"
STATE_LAYER = _hook("cache_utils.LinearAttentionLayer", _ROLLING_BACK)
RECORDING = tuple(
    _hook(name, _ROLLING_BACK)
    for name in (
        *("activate_past_recording", "crop", "record_past"),
        *("conv_states", "conv_kernel_size", "recurrent_states"),
    )
)


def uses_attention_interface(model: PreTrainedModel) -> bool:
    """Whether its attention is transformers' shared code, which obeys any mask it is given."""
    is_compatible = ATTENTION_BACKEND.find_or_warn(model)
    return bool(is_compatible and is_compatible())


def attention_implementation(config: PreTrainedConfig) -> str | None:
    """The kernel that was chosen, such as "sdpa" or "eager". None if it is not known."""
    name: str | None = ATTENTION_KERNEL.find_or_warn(config)
    return name


def cache_argument() -> str:
    """The name under which models take and return their cache. It differs between releases."""
    name = _find_cache_argument()
    if name is None:
        raise CACHE_ARGUMENT.error()
    return name


def knows_cache_argument() -> bool:
    """Whether `cache_argument` has an answer, for a feature that a model can run without."""
    if _find_cache_argument() is None:
        CACHE_ARGUMENT.warn()
        return False
    return True


def detailed_output(
    sequences: torch.Tensor,
    scores: tuple[torch.Tensor, ...],
    logits: tuple[torch.Tensor, ...],
    cache: Cache,
) -> Any:
    """What `generate` returns with `return_dict_in_generate`."""
    kind = CACHE_ARGUMENT.require(transformers)
    with_cache = {cache_argument(): cache}
    return kind(sequences=sequences, scores=scores or None, logits=logits or None, **with_cache)


def _find_cache_argument() -> str | None:
    output = CACHE_ARGUMENT.find(transformers)
    names = {field.name for field in dataclasses.fields(output)} if output else set()
    return next((name for name in ("cache", "past_key_values") if name in names), None)


def has_plain_layers(cache: Cache, *, may_slide: bool) -> bool:
    """Whether each layer holds only keys and values, in the form that `edit_states` needs."""
    hooks = (FULL_LAYER, SLIDING_LAYER) if may_slide else (FULL_LAYER,)
    kinds = [hook.find_or_warn(transformers) for hook in hooks]
    if any(type(layer) not in kinds for layer in cache.layers):
        return False
    for hook in CACHED_STATES:
        if not all(hasattr(layer, hook.name) for layer in cache.layers):
            hook.warn()
            return False
    return True


def edit_states(cache: Cache, edit: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace each layer's keys and values, whose last axis but one is that of the tokens."""
    for layer in cache.layers:
        for hook in CACHED_STATES:
            states = hook.require(layer)
            if states is not None and states.ndim > 2:  # Or else the layer is still empty.
                setattr(layer, hook.name, edit(states))


def can_crop(cache: Cache) -> bool:
    """Whether transformers can take the latest tokens out of this cache again."""
    return bool(CROPPABLE.find_or_warn(cache))


def continues_recurrence() -> bool:
    """Whether recurrent layers take several tokens on top of a state. Earlier, some dropped it."""
    return _release() >= (5, 27)


def empty_layers(model: PreTrainedModel) -> list[Any]:
    """The layers of a new cache for this model."""
    return list(DynamicCache(config=model.config).layers)


def has_mergeable_states(model: PreTrainedModel) -> bool:
    """Whether its cache has full attention and recurrent states that `join_rows` knows, only."""
    full = FULL_LAYER.find_or_warn(transformers)
    linear, both, neither = (hook.find_or_warn(transformers) for hook in RECURRENT_LAYERS)
    kinds = {type(layer) for layer in empty_layers(model)}
    has_each = bool(kinds & {full, both} and kinds & {linear, both})
    return has_each and kinds <= {full, linear, both, neither}


def join_rows(parts: list[tuple[list[Any], list[int]]], device: torch.device) -> list[Any]:
    """New layers with the recurrent states of some rows from each of several caches' layers.

    A layer has its states in dicts, and any other tensor of it only counts tokens.
    """
    rows = [torch.tensor(numbers, device=device) for _, numbers in parts]
    joined = []
    for number, first in enumerate(parts[0][0]):
        layer = copy.copy(first)
        for name, value in vars(first).items():
            if isinstance(value, Tensor):
                setattr(layer, name, value.clone())
            elif isinstance(value, dict):
                tables = [getattr(layers[number], name) for layers, _ in parts]
                setattr(layer, name, {key: _join([t[key] for t in tables], rows) for key in value})
        joined.append(layer)
    return joined


def _join(values: list[Any], rows: list[Tensor]) -> Any:
    if not isinstance(values[0], Tensor):
        return values[0]
    chosen = [value.index_select(0, some) for value, some in zip(values, rows, strict=True)]
    return chosen[0] if len(chosen) == 1 else torch.cat(chosen)


def can_record_states() -> bool:
    """Whether `record_states` has all that it needs. If not, a notice says what is missing."""
    kind = STATE_LAYER.find_or_warn(transformers)
    if kind is None:
        return False
    layer = kind()
    return all(hook.find_or_warn(layer) is not None for hook in RECORDING)


def reports_past_states(model: PreTrainedModel) -> bool:
    """Whether its layers keep their states in the cache, and hand it the one after each token."""
    if not source_mentions(model, "update_conv_state"):
        return False
    has_only_convolutions = not source_mentions(model, "update_recurrent_state")
    return has_only_convolutions or source_mentions(model, "get_recurrent_states_to_keep")


def restarts_its_scan(model: PreTrainedModel) -> bool:
    """Whether a call of several tokens drops the recurrent state, as the first Mamba's does."""
    return source_mentions(model, "mamba_selective_scan")


def limits_time_steps(model: PreTrainedModel) -> bool:
    """Whether its Mamba layers clamp their time step, which a call of one token does not do."""
    limits = (getattr(module, "time_step_limit", None) for module in model.modules())
    return any(limit and tuple(limit) != (0, math.inf) for limit in limits)


def state_layers(layers: Sequence[Any]) -> list[Any]:
    """Those of a cache's layers that have recurrent or convolution states."""
    kind = STATE_LAYER.require(transformers)
    return [layer for layer in layers if isinstance(layer, kind)]


def record_states(layers: Sequence[Any], tokens: int) -> None:
    """Prepare for a call, of whose last tokens `roll_back_states` may take back so many.

    The call must have more tokens than that, or else be one of several with a token each.
    """
    if tokens:
        for layer in state_layers(layers):
            STATE_LAYER.require(transformers).activate_past_recording(layer, tokens)


def roll_back_states(layers: Sequence[Any], tokens: int) -> None:
    """Take the last tokens out of the recurrent and convolution states, and stop recording."""
    for layer in state_layers(layers):
        if tokens or layer.record_past:
            STATE_LAYER.require(transformers).crop(layer, -tokens)
            _stop_recording(layer)


def record_past(cache: Cache, tokens: int) -> None:
    """As `record_states`, for all that a cache holds."""
    cache.activate_past_recording(recurrent_states_to_keep=tokens)


def roll_back(cache: Cache, tokens: int) -> None:
    """As `roll_back_states`, for all that a cache holds. It must follow `record_past`."""
    cache.crop(-tokens)
    for layer in state_layers(cache.layers):
        _stop_recording(layer)
    for layer in cache.layers:
        if hasattr(layer, "record_past"):
            layer.record_past = False


def _stop_recording(layer: Any) -> None:
    """Leave a layer that has been cropped as if it had never recorded.

    Its states are views that keep the whole call alive. After a prompt that is shorter than the
    kernel, transformers also leaves the convolution's state too short for the next call.
    """
    layer.record_past = False
    for name in ("recurrent_states_to_keep", "recurrent_states_history"):
        vars(layer).pop(name, None)
    for key, state in layer.conv_states.items():
        if state is not None:
            missing = layer.conv_kernel_size[key] - state.shape[-1]
            layer.conv_states[key] = torch.nn.functional.pad(state, (missing, 0)).contiguous()
    for key, state in layer.recurrent_states.items():
        if state is not None:
            layer.recurrent_states[key] = state.clone()


def compresses_sparse_latents() -> bool:
    """Whether sparse latent attention caches its latents. Earlier releases cache whole keys."""
    return _release() >= (5, 27)


def _release() -> tuple[int, ...]:
    return tuple(map(int, transformers.__version__.split(".")[:2]))


def builds_sliding_masks(model: PreTrainedModel) -> bool:
    """Whether the decoder's masks obey `sliding_window`. Otherwise only its cache does."""
    code = sys.modules[type(model.get_decoder()).__module__]
    return hasattr(code, "create_sliding_window_causal_mask")


def source_mentions(model: PreTrainedModel, name: str) -> bool:
    """Whether the decoder's source file has this name in it, which no config would tell."""
    forward = inspect.unwrap(type(model.get_decoder()).forward)
    try:
        return name in inspect.getsource(sys.modules[forward.__module__])
    except (OSError, TypeError):  # A class from a notebook has no file.
        return False


# Experts and extensions.

_SPARING_EXPERTS = "Keeping a batch from copying experts on the GPU"
EXPERTS_KERNEL = _hook("config._experts_implementation", _SPARING_EXPERTS)
EXPERTS_FUNCTIONS = _hook("integrations.moe.ALL_EXPERTS_FUNCTIONS", _SPARING_EXPERTS)
EXPERTS_DECORATOR = _hook(
    "integrations.moe.use_experts_implementation", "Reading only the experts that are picked"
)
ROUTING = _hook("top_k_index", "Reading the picked experts ahead")
EXPERTS_LAYOUT = tuple(
    _hook(name, "Computing experts as they arrive")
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
    _hook(kind.__name__, EXPERTS_DECORATOR.feature).warn()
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


# Quantizing.

_CHOOSING_LAYERS = "Choosing the layers to quantize"
HEADS = _hook("quantizers.base.get_keys_to_not_convert", _CHOOSING_LAYERS)
SHOULD_CONVERT = _hook("quantizers.quantizers_utils.should_convert_module", _CHOOSING_LAYERS)
IN_FLOAT32 = tuple(
    _hook(name, _CHOOSING_LAYERS)
    for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
)
CONVERSIONS = _hook(
    "modeling_utils.get_model_conversion_mapping", "Quantizing experts that are stored fused"
)
SEPARATED_EXPERTS = _hook("quantizers.base.MODULES_TO_PATCH_FOR_QUANTIZATION", CONVERSIONS.feature)


def heads_of(model: PreTrainedModel) -> list[str]:
    """The modules that transformers' quantizers leave alone by default: the output's, and tied."""
    return list(HEADS.require(transformers)(model))


def kept_in_float32(model: PreTrainedModel) -> list[str]:
    return [pattern for hook in IN_FLOAT32 for pattern in hook.require(model) or ()]


def should_convert(path: str, patterns: Sequence[str]) -> bool:
    return bool(SHOULD_CONVERT.require(transformers)(path, list(patterns)))


def names_when_separate(model: PreTrainedModel) -> dict[str, list[str]]:
    """For a fused parameter, the matrices of an expert that transformers would join to make it."""
    found = {}
    for conversion in CONVERSIONS.require(transformers)(model):
        steps = [type(step).__name__ for step in getattr(conversion, "operations", ())]
        sources = [re.search(r"\*\\?\.(\w+)\\?\.weight", p) for p in conversion.source_patterns]
        if steps in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]) and all(sources):
            fused = conversion.target_patterns[0].rpartition(".")[2]
            found[fused] = [source[1] for source in sources if source]
    return found


def separates_experts(module: object, method: str) -> bool:
    """Whether transformers gives each expert a module of its own, for this `quant_method`."""
    entry = SEPARATED_EXPERTS.require(transformers).get(type(module).__name__)
    return bool(entry and method in entry["quantization_methods"])


# The inside of `generate`.

SAMPLE = _hook("_sample", "Counting the tokens of greedy decoding and sampling")
BEAM_SEARCH = _hook("_beam_search", "Counting the tokens of beam search")
ASSISTED = _hook("_assisted_decoding", "Counting the tokens of assisted decoding")
DRAFT_LOOP = _hook(SAMPLE.name, _DRAFTS)
CHAIN_LOOP = _hook(ASSISTED.name, CROPPABLE.feature)
AUTO_COMPILE = _hook("_valid_auto_compile_criteria", "Keeping `generate` from compiling the model")
_STOPPING_AT_ONCE = "Saving the last pass of a text on Apple's GPUs"
PREFILL = _hook("_prefill", f"{_STOPPING_AT_ONCE}, or the passes of a prompt's chunks,")
IS_ASSISTANT = _hook("is_assistant", _STOPPING_AT_ONCE)
_GENERATION_RULES = "Applying the generation config's rules to a batch"
SPECIAL_TOKENS = _hook("_prepare_special_tokens", _GENERATION_RULES)
MAKE_PROCESSORS = _hook("_get_logits_processor", _GENERATION_RULES)
_STEERING = "Choosing the length of each chain of guesses"
MAKE_GENERATOR = _hook("_get_candidate_generator", _STEERING)
GET_CANDIDATES = _hook("get_candidates", _STEERING)
UPDATE_STRATEGY = _hook("update_candidate_strategy", _STEERING)
LOOKUP_LENGTH = _hook("num_output_tokens", _STEERING)
DRAFT_LENGTH = _hook("num_assistant_tokens", _STEERING)
DRAFT_THRESHOLDS = tuple(
    _hook(f"{config}.assistant_confidence_threshold", _STEERING)
    for config in ("generation_config", "assistant_generation_config")
)
# The processors that a rejected guess would disturb, by a part of their classes' names.
STATEFUL_PROCESSORS = {
    part: _hook(name, "Checking a chain of guesses with logits processors")
    for part, name in {
        "ClassifierFreeGuidance": "UnbatchedClassifierFreeGuidanceLogitsProcessor",
        "SynthID": "SynthIDTextWatermarkLogitsProcessor",
        "PrefixConstrained": "PrefixConstrainedLogitsProcessor",
    }.items()
}


@dataclass(frozen=True)
class Decoding:
    """What `generate` has prepared for one of its loops. `inputs` go on to the model."""

    ids: torch.Tensor
    config: GenerationConfig
    processors: Any  # A `LogitsProcessorList`, whose annotations name obsolete tensor classes.
    stopping_criteria: StoppingCriteriaList
    streamer: Any
    inputs: dict[str, Any]

    @property
    def cache(self) -> Any:
        """The cache among the inputs. Some models have none, or a class of their own."""
        return self.inputs.get(cache_argument())

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Decoding | None":
        """Read the arguments of a loop. It is None if they are passed in an unknown way."""
        needed = {"generation_config", "logits_processor", "stopping_criteria"}
        if len(args) != 1 or not needed <= kwargs.keys():
            return None
        inputs = dict(kwargs)
        return cls(
            ids=args[0],
            config=inputs.pop("generation_config"),
            processors=inputs.pop("logits_processor"),
            stopping_criteria=inputs.pop("stopping_criteria"),
            streamer=inputs.pop("streamer", None),
            inputs=inputs,
        )


def override(base: type, hook: Hook, wrap: Callable[[Method], Method]) -> dict[str, Method]:
    """The member with which a subclass wraps a private method, or none if `base` lacks it.

    The feature that needs the method reports its absence.
    """
    method = hook.find(base)
    if method is None:
        return {}
    return {hook.name: functools.wraps(method)(wrap(method))}


def without_compiling(base: type) -> dict[str, Method]:
    """The member that keeps `generate` from compiling a subclass.

    The public `disable_compile` would be lost whenever a caller brings a config of their own.
    """
    AUTO_COMPILE.find_or_warn(base)
    return override(base, AUTO_COMPILE, lambda _: lambda *_, **__: False)


def can_use_drafts() -> bool:
    """Whether a draft has a loop to replace, and a cache to work on."""
    has_loop = DRAFT_LOOP.find_or_warn(transformers.GenerationMixin) is not None
    return has_loop and knows_cache_argument()


def stopping_at_once(prefill: Method) -> Method:
    """Wrap `PREFILL`, to save a model the pass after the end of a text.

    On Apple's GPUs transformers notices that end a token late. It decides so just after the
    prefill, and makes an exception for an assistant model alone, so the model poses as one.
    """

    def then_pose(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        output = prefill(model, *args, **kwargs)
        if model.device.type != "cpu":
            given = (*args, *kwargs.values())
            config = next((each for each in given if isinstance(each, GenerationConfig)), None)
            if hasattr(config, IS_ASSISTANT.name):
                setattr(config, IS_ASSISTANT.name, True)
            else:
                IS_ASSISTANT.warn()
        return output

    return then_pose


@contextlib.contextmanager
def posing_ends_with_loop(model: PreTrainedModel, config: GenerationConfig) -> Iterator[None]:
    """Put back what `stopping_at_once` changes in the config while a loop runs."""
    if model.device.type != "cpu" or config.prefill_chunk_size:
        PREFILL.find_or_warn(model)
    before = IS_ASSISTANT.find(config)
    try:
        yield
    finally:
        if hasattr(config, IS_ASSISTANT.name):
            setattr(config, IS_ASSISTANT.name, before)


def processor_maker(model: PreTrainedModel, config: GenerationConfig) -> Method | None:
    """The function with which `generate` makes logits processors. It prepares the config for that.

    It takes a config, `input_ids_seq_length` and `encoder_input_ids`. If transformers' methods have
    changed, it is None, and a notice says so.
    """
    device = model.device
    prepare = _find_callable(
        SPECIAL_TOKENS, model, config, kwargs_has_attention_mask=True, device=device
    )
    arguments = {"input_ids_seq_length": 1, "encoder_input_ids": None, "device": device}
    make = _find_callable(MAKE_PROCESSORS, model, generation_config=config, **arguments)
    if not (prepare and make):
        return None
    prepare()
    return make


def refuses_assistants(model: PreTrainedModel) -> bool:
    """Whether its class tells `generate` not to check guesses. Only such classes have the names."""
    is_stateful = getattr(model, "_is_stateful", False)  # 5.17 has it, and 5.27 asks the cache.
    return bool(is_stateful or getattr(model, "_supported_generation_modes", None))


def may_keep_state(processor: object) -> bool:
    """Whether a logits processor could be changed by seeing a token that is then taken back."""
    kind = type(processor)
    if not kind.__module__.startswith("transformers."):
        return True
    for part, hook in STATEFUL_PROCESSORS.items():
        if part in kind.__name__ or hook.find_or_warn(transformers) is None:
            return True
    return False


def assisted_loop(
    model: PreTrainedModel, decoding: Decoding, draft: PreTrainedModel | None
) -> Callable[[], Any] | None:
    """transformers' assisted decoding, ready to run. It passes by the override that counts tokens.

    It is None, with a notice, if that loop is gone or takes other arguments.
    """
    loop = CHAIN_LOOP.find_or_warn(type(model))
    if loop is None:
        return None
    arguments = {
        "logits_processor": decoding.processors,
        "stopping_criteria": decoding.stopping_criteria,
        "generation_config": decoding.config,
        "streamer": decoding.streamer,
        "inputs_tensor": decoding.ids,
        "assistant_model": draft,
    }
    # The loop would take any other name for an input of the model.
    if not arguments.keys() <= inspect.signature(loop).parameters.keys():
        CHAIN_LOOP.warn()
        return None
    return functools.partial(
        inspect.unwrap(loop), model, decoding.ids, **arguments, **decoding.inputs
    )


class Candidates:
    """The controls of the object that makes the guesses in transformers' assisted decoding."""

    def __init__(self, generator: Any, length: Hook) -> None:
        self._generator = generator
        self._length = length

    @classmethod
    def of(cls, generator: object, *, by_lookup: bool) -> "Candidates | None":
        """Take control of a generator. It is None, with a notice, if a control is missing."""
        length = LOOKUP_LENGTH if by_lookup else DRAFT_LENGTH
        thresholds = () if by_lookup else DRAFT_THRESHOLDS
        for hook in (length, GET_CANDIDATES, UPDATE_STRATEGY, *thresholds):
            if hook.find_or_warn(generator) is None:
                return None
        for hook in thresholds:  # Or it would end a chain early, to make a pass cheaper.
            config, field = hook.name.split(".")
            setattr(getattr(generator, config), field, 0)
        return cls(generator, length)

    def set_length(self, length: int) -> None:
        setattr(self._generator, self._length.name, length)

    def watch(
        self,
        before_guessing: Callable[[], None],
        after_guessing: Callable[[int], None],
        after_checking: Callable[[int], None],
    ) -> None:
        """Call these in each round, with the number of tokens that were guessed, then accepted."""
        guess = GET_CANDIDATES.require(self._generator)
        update = UPDATE_STRATEGY.require(self._generator)

        def get_candidates(ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            before_guessing()
            candidates = guess(ids, *args, **kwargs)
            after_guessing(candidates[0].shape[1] - ids.shape[1])
            return candidates

        def update_strategy(ids: torch.Tensor, scores: torch.Tensor, matches: int) -> None:
            after_checking(int(matches))
            update(ids, scores, matches)

        setattr(self._generator, GET_CANDIDATES.name, get_candidates)
        setattr(self._generator, UPDATE_STRATEGY.name, update_strategy)


# Training.

CHECKPOINT_FUNCTION = _hook("_gradient_checkpointing_func", "Reading ahead of checkpointed blocks")
ADAPTER_MARK = _hook("_hf_peft_config_loaded", "Saving the adapter that is inside a model")
NOT_BROADCAST = Hook("torch", "parameters_to_ignore", "DistributedDataParallel on streamed weights")
# `prepare_model_for_kbit_training` casts each 16-bit weight to float32, which would load the whole
# model. With this mark, which nothing else reads, it only freezes them and turns checkpointing on.
NOT_TO_BE_UPCAST = {"hqq_quantized": True}


def checkpoint_functions(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, Method]]:
    """Each module that has gradient checkpointing turned on, and the function that it calls."""
    for module in model.modules():
        if vars(module).get("gradient_checkpointing") is True and module.training:
            function = CHECKPOINT_FUNCTION.find_or_warn(module)
            if function:
                yield module, function


def set_checkpoint_function(module: torch.nn.Module, function: Method) -> None:
    vars(module)[CHECKPOINT_FUNCTION.name] = function


def saves_its_adapter(model: PreTrainedModel) -> bool:
    """Whether transformers' `save_pretrained` would write an adapter, and none of the weights."""
    return bool(ADAPTER_MARK.find_or_warn(model))


def save_only_the_adapter(model: PreTrainedModel) -> None:
    """Have transformers treat an adapter that PEFT put into the model as one that it added."""
    setattr(model, ADAPTER_MARK.name, True)


def is_targeted_layer(prefix: str) -> bool:
    """Whether the layer with this prefix in a state dict is one that an adapter has wrapped."""
    return prefix.endswith(".base_layer.") and not prefix.endswith(".token_adapter.base_layer.")


def is_prepared_by_accelerate(model: torch.nn.Module) -> bool:
    """Whether this very module was given to a trainer, and not one around it."""
    return bool(vars(model).get("_is_accelerate_prepared"))


def keep_from_broadcast(wrapper: torch.nn.Module, names: set[str]) -> None:
    """Tell a `DistributedDataParallel` that is being built to leave these tensors alone."""
    NOT_BROADCAST.require(wrapper).update(names)


# PEFT.

_FOLDING = "Reading by routing the experts that an adapter changes"
ADAPTED_PARAMETER = Hook("peft", "get_param", _FOLDING)
DELTA_FACTORS = Hook("peft", "get_delta_factors", _FOLDING)
_SAVED_PREFIX = "base_model.model."
# PEFT saves a resized embedding under up to three names.
_SAVED_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
_WRAPPED = re.compile(r"\.(?:token_adapter\.)?base_layer\.")
_PEFTS_OWN = re.compile(
    r"\.(?:lora_|ia3_|hada_|lokr_|base_layer|token_adapter|trainable_tokens_|modules_to_save"
    r"|original_module)"
)
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.default(?=\.|$)")


def adapted_parameters(model: torch.nn.Module) -> list[tuple[str, Any, torch.Tensor]]:
    """The name, PEFT's wrapper and the base's weight for each of an adapter's `target_parameters`.

    A wrapper comes after those inside it.
    """
    found = []
    for name, module in reversed(list(model.named_modules())):
        get_parameter = ADAPTED_PARAMETER.find(module)
        if get_parameter:
            found.append((name, module, get_parameter()))
    return found


def delta_factors(wrapper: Any) -> tuple[torch.Tensor, torch.Tensor, float] | None:
    """The wrapper's change to a stack of experts, as `left @ right * scaling`."""
    get_factors = _find_callable(DELTA_FACTORS, wrapper, wrapper.active_adapters[0])
    return get_factors() if get_factors else None


def usual_tensor_name(name: str) -> str:
    """An adapter's tensor as PEFT saves it. Training scripts often save a raw state dict."""
    name = name.replace("_orig_mod.", "").replace(".modules_to_save.default.", ".")
    name = _ADAPTER_NAME.sub(r"\1", name)
    return _SAVED_PREFIX + name.removeprefix(_SAVED_PREFIX)


def module_of_saved(tensor_name: str) -> str:
    """The path in the base model of the module that an adapter's tensor belongs to."""
    name = tensor_name.removeprefix(_SAVED_PREFIX)
    path, *inside = _PEFTS_OWN.split(name)
    return path if inside else path.rpartition(".")[0]


def saved_under(module_name: str, tensor_name: str) -> str:
    """The name of an adapter's tensor, were it saved from the model around this module."""
    return f"{_SAVED_PREFIX}{module_name}.{tensor_name.removeprefix(_SAVED_PREFIX)}"


def whole_tensors(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those of an adapter's tensors that replace one of the base model's, by their names there."""
    whole = {}
    for name, tensor in tensors.items():
        plain = _WRAPPED.sub(".", name.removeprefix(_SAVED_PREFIX))
        if not _PEFTS_OWN.search(plain):
            whole[plain] = tensor
    return whole


def is_saved_copy(tensor_name: str) -> bool:
    """Whether an adapter's tensor is a further copy of one that has a place in the model."""
    return bool(_SAVED_COPY.search(tensor_name))
