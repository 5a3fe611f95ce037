import pytest
from release import harness


@pytest.fixture(params=harness.RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder of one release."""
    return request.param
