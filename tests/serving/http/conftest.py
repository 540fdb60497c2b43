import pytest

from tests.support.serving import serving


@pytest.fixture(scope="module")
def served(shared_model):
    with serving(shared_model) as endpoint:
        yield endpoint
