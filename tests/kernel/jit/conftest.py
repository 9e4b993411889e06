import pytest


@pytest.fixture
def target():
    """Disable the parent fixture: these tests choose their own targets, and guard mode prints no timings."""
