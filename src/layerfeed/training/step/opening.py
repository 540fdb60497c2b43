"""Opening a model with its memory divided for training."""

from dataclasses import replace

from layerfeed.models.open import open_model
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.models.settings import Settings
from layerfeed.storage.location import Location
from layerfeed.weights.placement import Limit


def open_for_training(location: Location, settings: Settings) -> StreamedModel:
    """Open a model as `open_model` does, but with blocks kept whole and room for activations."""
    limits = settings.limits
    device = limits.device and _halved(limits.device)
    limits = replace(limits, host=_halved(limits.host), device=device, whole_blocks=True)
    settings = replace(settings, limits=limits)
    warning = "will be read over the network twice in every step"
    return open_model(location, settings, network_warning=warning)


def _halved(limit: Limit) -> Limit:
    """A step hides its reads, so the optimizer and the activations need the memory more."""
    return limit if limit.size == "min" else limit.leaving(limit.size // 2)
