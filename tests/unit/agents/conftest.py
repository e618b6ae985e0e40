import pytest

from papayya.testing import offline


@pytest.fixture
def in_memory():
    """Keep the test's runs in memory. Each agent keeps its own model."""
    with offline():
        yield
