"""Unit tests run without servers and without other processes."""

import pytest


@pytest.fixture
def temporal():
    pytest.fail("A unit test may not use a server. Move it to tests/integration or tests/e2e.")


own_temporal = postgres = temporal
