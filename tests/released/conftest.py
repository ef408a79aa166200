import pytest

from tests.released import scene


@pytest.fixture(autouse=True)
def root():
    """Set up before `mount`, so that it outlasts the test's daemons."""
    with scene.empty_root():
        yield
