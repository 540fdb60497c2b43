"""What a streamed model adds to its transformers class, and what it refuses."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

from layerfeed._errors import LayerfeedError
from layerfeed.models.feed import Feed
from layerfeed.models.recipes import leaves
from layerfeed.pipeline.pipeline import Pipeline

_FEED, _IS_WHOLE = "_layerfeed_feed", "_layerfeed_is_whole"


def attach(model: PreTrainedModel, feed: Feed) -> None:
    """Inner models too, since `generate` and users call an encoder or a base model directly."""
    for module in model.modules():
        module.__dict__["_apply"] = functools.partial(_refuse_changes, module, feed._pipeline)
        if isinstance(module, PreTrainedModel):
            module.__dict__.update({_FEED: feed, _IS_WHOLE: module is model})
            module.__class__ = _streaming_class(type(module))  # type: ignore[arg-type]


@functools.cache
def _streaming_class(base: Any) -> Any:
    members: dict[str, Any] = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "config_class": base.config_class,
        "forward": _as_one_pass(base.forward),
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
        members["generate"] = _with_one_bar(base.generate)
    return type(base)(base.__name__, (base,), members)


def _feed_of(model: Any) -> Feed:
    feed: Feed = model.__dict__[_FEED]
    return feed


def _as_one_pass(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def one_pass(self: Any, *args: Any, **kwargs: Any) -> Any:
        feed = _feed_of(self)
        pipeline = feed._pipeline
        with pipeline.turn(), torch.no_grad():
            if pipeline.is_my_pass():
                return forward(self, *args, **kwargs)
            try:
                with pipeline.one_pass(id(self), whole=self.__dict__[_IS_WHOLE]):
                    output = forward(self, *args, **kwargs)
            finally:
                if not feed._generating:
                    pipeline.progress.close()
        _refuse_overflow(output)
        if feed._profile:
            print(f"layerfeed: {feed.stats()}", file=sys.stderr)
        return output

    return one_pass


def _refuse_overflow(output: Any) -> None:
    """float16 ends at 65,504, and models that were trained in bfloat16 often go beyond."""
    values = output.values() if isinstance(output, dict) else leaves(output, torch.Tensor)
    for value in values:
        is_half = isinstance(value, torch.Tensor) and value.dtype == torch.float16
        if is_half and value.numel() and not value.max() < math.inf:  # NaN fails it too.
            raise LayerfeedError(
                "The model overflowed float16, so its output is not numbers. "
                'Open it with dtype="bfloat16" or dtype="float32".'
            )


def _with_one_bar(generate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(generate)
    def with_one_bar(self: Any, *args: Any, **kwargs: Any) -> Any:
        feed = _feed_of(self)
        feed._generating += 1
        try:
            return generate(self, *args, **kwargs)
        finally:
            feed._generating -= 1
            feed._pipeline.progress.close()

    return with_one_bar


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
            f"{probe.device}. Open it again with AutoModel.from_pretrained(..., device=, dtype=)."
        )
    return module
