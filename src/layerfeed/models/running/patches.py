"""What a streamed model adds to its transformers class, and what it refuses."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

from layerfeed.common.errors import LayerfeedError
from layerfeed.models.running.feed import Feed
from layerfeed.models.running.generation import decoding_methods
from layerfeed.models.running.passes import IS_WHOLE, as_one_call, as_one_pass, in_turn
from layerfeed.pipeline.pipeline import Pipeline

_FEED = "_layerfeed_feed"


def attach(model: PreTrainedModel, feed: Feed) -> None:
    """Inner models too, since `generate` and users call an encoder or a base model directly."""
    for module in model.modules():
        module.__dict__["_apply"] = functools.partial(_refuse_changes, module, feed._pipeline)
        if isinstance(module, PreTrainedModel):
            module.__dict__.update({_FEED: feed, IS_WHOLE: module is model})
            module.__class__ = _streaming_class(type(module))  # type: ignore[arg-type]


@functools.cache
def _streaming_class(base: Any) -> Any:
    members: dict[str, Any] = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "config_class": base.config_class,
        "forward": as_one_pass(base.forward),
        "feed": property(_feed_of),
        "tokenizer": _preprocessor("tokenizer"),
        "processor": _preprocessor("processor"),
        "tie_weights": lambda self, *args, **kwargs: None,
        "_valid_auto_compile_criteria": lambda self, *args, **kwargs: False,
        "save_pretrained": _refusal("saved", "Its checkpoint is unchanged: copy that instead."),
        "resize_token_embeddings": _refusal(
            "resized", "Resize it with transformers, and save that."
        ),
        "__reduce_ex__": _refusal(
            "pickled or copied", "Call AutoModel.from_pretrained again, in each process."
        ),
    }
    if hasattr(base, "generate"):
        members["generate"] = as_one_call(base.generate)
        members |= decoding_methods(base)
        members["prepare_inputs_for_generation"] = in_turn(base.prepare_inputs_for_generation)
    return type(base)(base.__name__, (base,), members)


def _feed_of(model: Any) -> Feed:
    feed: Feed = model.__dict__[_FEED]
    return feed


def _preprocessor(kind: str) -> property:
    def get(model: Any) -> Any:
        if kind in model.__dict__:
            return model.__dict__[kind]
        if kind in model._modules:
            return model._modules[kind]
        return _feed_of(model)._preprocessor(kind)

    def put(model: Any, value: Any) -> None:
        model.__dict__[kind] = value

    return property(get, put)


def _refusal(action: str, cure: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise LayerfeedError(f"A streamed model cannot be {action}. {cure}")

    return refuse


def _refuse_changes(
    module: torch.nn.Module,
    pipeline: Pipeline,
    convert: Callable[[torch.Tensor], torch.Tensor],
    recurse: bool = True,
) -> torch.nn.Module:
    """`to`, `cuda`, `half` and the like all come here."""
    weight = next((weight for weight in module.parameters() if weight.is_floating_point()), None)
    if weight is None or pipeline.is_my_pass():  # Some models cast their router as they run.
        return torch.nn.Module._apply(module, convert, recurse)  # type: ignore[no-any-return]
    probe = torch.empty(0, dtype=weight.dtype, device=weight.device)
    try:
        converted = convert(probe)
        same = (converted.dtype, converted.device) == (probe.dtype, probe.device)
    except (AssertionError, RuntimeError):  # No such device here.
        same = False
    if not same:
        raise LayerfeedError(
            f"A streamed model cannot be moved or cast: it computes in {probe.dtype} on "
            f"{probe.device}. Open it again with AutoModel.from_pretrained(..., device=, dtype=). "
            "To transformers.pipeline, which moves a model to the first GPU, pass "
            "device=model.device."
        )
    return module
