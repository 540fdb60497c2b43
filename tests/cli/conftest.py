"""The places that the tests of `layerfeed batch` write their outputs to."""

import pytest

from tests.support.jobs import Place, open_place


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    return open_place(request, tmp_path)


@pytest.fixture
def local(tmp_path):
    return Place(tmp_path / "place")
