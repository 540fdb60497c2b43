"""Each `AutoModelFor…` class has a namesake in transformers, and the interface of `AutoModel`."""

import transformers

import layerfeed
from tests.compatibility import surface


def test_they_take_what_auto_model_took():
    recorded = set(surface.read_record()["layerfeed.AutoModel.from_pretrained()"])
    names = [name for name in layerfeed.__all__ if name.startswith("AutoModelFor")]
    assert len(names) == 9
    for name in names:
        assert hasattr(transformers, name)
        assert recorded <= set(surface.describe_signature(getattr(layerfeed, name).from_pretrained))
