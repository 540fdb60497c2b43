"""transformers' ways of naming a GPU and its budget."""

import pytest

from layerfeed.api.options import parse_options


@pytest.mark.parametrize(
    ("options", "device", "budget"),
    [
        ({"max_memory": {0: "1GB", "cpu": "2GB"}}, "cuda:0", 10**9),
        ({"max_memory": {0: 0, "cpu": "2GB"}}, "cpu", None),
        ({"max_memory": {"cpu": "2GB"}, "device_map": "auto"}, "cpu", None),
        ({"max_memory": {"cuda:0": 500}, "device_map": {"a": 0, "b": "disk"}}, "cuda:0", 500),
    ],
    ids=str,
)
def test_max_memory_chooses_the_device_and_caps_it(options, device, budget):
    settings = parse_options("unused", options)[1]
    assert str(settings.device) == device
    assert getattr(settings.limits.device, "size", None) == budget
