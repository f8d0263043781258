import pytest

from tests.support.scripts import Scripts


@pytest.fixture
def scripts(data):
    return Scripts(data)
