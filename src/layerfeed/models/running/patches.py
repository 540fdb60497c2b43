"""What a streamed model adds to its transformers class, and what it refuses.

Each model's class is swapped for a subclass of the same name, so that `isinstance`, pipelines and
transformers' own lookups by class go on working.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from transformers import PreTrainedModel

from layerfeed.common.errors import LayerfeedError
from layerfeed.models.autograd.data_parallel import watch_for_wrappers
from layerfeed.models.autograd.trainers import let_peft_save_embeddings, training_members
from layerfeed.models.running.feed import Feed, runtime_of
from layerfeed.models.running.generation import decoding_methods
from layerfeed.models.running.passes import as_one_pass, as_one_request, in_turn
from layerfeed.models.running.runtime import Runtime
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.pipeline.scheduler import Scheduler
from layerfeed.weights import compat as torch_compat
from layerfeed.weights.streamed import Streamed

_FEED = "_layerfeed_feed"


def attach(model: PreTrainedModel, runtime: Runtime) -> StreamedModel:
    """Patch a model, and its inner models: users call an encoder or a base model directly."""
    feed = Feed(runtime)
    should_convert = functools.partial(_should_convert, runtime.pipeline.scheduler)
    for module in model.modules():
        torch_compat.intercept_conversions(module, should_convert)
        if isinstance(module, PreTrainedModel):
            vars(module)[_FEED] = feed
            module.__class__ = _streaming_class(type(module))  # type: ignore[arg-type]
    let_peft_save_embeddings(model)
    watch_for_wrappers()
    return cast(StreamedModel, model)


@functools.cache
def _streaming_class(base: Any) -> Any:
    members: dict[str, Any] = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "config_class": base.config_class,
        "forward": as_one_pass(base.forward),
        "feed": property(lambda self: vars(self)[_FEED]),
        "tokenizer": _preprocessor("tokenizer"),
        "processor": _preprocessor("processor"),
        "tie_weights": lambda self, *args, **kwargs: None,
        **training_members(base),
        "resize_token_embeddings": _refusal(
            "resized", "Resize it with transformers, and save that."
        ),
        "__reduce_ex__": _refusal(
            "pickled or copied", "Call AutoModel.from_pretrained again, in each process."
        ),
    }
    if hasattr(base, "generate"):
        members["generate"] = as_one_request(base.generate)
        members["prepare_inputs_for_generation"] = in_turn(base.prepare_inputs_for_generation)
        members.update(decoding_methods(base))
    return type(base)(base.__name__, (base,), members)


def _preprocessor(kind: str) -> property:
    """The checkpoint's tokenizer or processor, unless the user or the model has set its own."""

    def get(model: StreamedModel) -> Any:
        for own in (vars(model), torch_compat.children_of(model)):
            if kind in own:
                return own[kind]
        return runtime_of(model).preprocessor(kind)

    def put(model: StreamedModel, value: Any) -> None:
        vars(model)[kind] = value

    return property(get, put)


def _refusal(action: str, cure: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise LayerfeedError(f"A streamed model cannot be {action}. {cure}")

    return refuse


def _should_convert(
    scheduler: Scheduler, module: torch.nn.Module, convert: torch_compat.Conversion
) -> bool:
    """Whether torch may move or cast a module. It raises if that would change its weights.

    If it would not, the layers that were added to the module are converted here.
    """
    weights = (each for each in module.parameters() if isinstance(each, Streamed))
    weight = next((weight for weight in weights if weight.is_floating_point()), None)
    if weight is None or scheduler.in_pass():  # Some models cast their router as they run.
        return True
    probe = torch.empty(0, dtype=weight.dtype, device=weight.device)
    try:
        converted = convert(probe)
        is_same = converted.dtype == probe.dtype and converted.device == probe.device
    except (AssertionError, RuntimeError):  # There is no such device here.
        is_same = False
    if not is_same:
        raise LayerfeedError(
            f"A streamed model cannot be moved or cast: it computes in {probe.dtype} on "
            f"{probe.device}. Open it again with AutoModel.from_pretrained(..., device=, dtype=). "
            "To transformers.pipeline, which moves a model to the first GPU, pass "
            "device=model.device. A Trainer moves it there too, unless its arguments have "
            "use_cpu=True."
        )
    _convert_added_layers(module, convert)
    return False


def _convert_added_layers(module: torch.nn.Module, convert: torch_compat.Conversion) -> None:
    """Convert each part that has parameters of which none is streamed, such as an adapter's."""
    for child in module.children():
        are_streamed = [isinstance(each, Streamed) for each in child.parameters()]
        if any(are_streamed):
            _convert_added_layers(child, convert)
        elif are_streamed:
            torch_compat.APPLY.require(torch)(child, convert)
