import pytest

from tests.helpers.support import IMPLEMENTATIONS, use_implementation


@pytest.fixture(scope="module", params=IMPLEMENTATIONS)
def implementation(request):
    """Runs a test on each backend, also in the functions that have no `implementation`."""
    with use_implementation(request.param):
        yield request.param
