"""Opening a model with its memory divided for training."""

from layerfeed.models.open import open_model
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.models.settings import Settings
from layerfeed.storage.location import Location


def open_for_training(location: Location, settings: Settings) -> StreamedModel:
    """Open a model as `open_model` does."""
    return open_model(location, settings)
