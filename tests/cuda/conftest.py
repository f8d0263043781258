import pytest

from tests.cuda.standin import StandIn

BUILDS = [
    pytest.param("torch_2_14", marks=pytest.mark.cuda),
    *(pytest.param(f"torch_2_{minor}", marks=pytest.mark.heavy) for minor in (6, 10, 16)),
]


@pytest.fixture(params=BUILDS)
def gpu(request, cli, data):
    return StandIn(request.param, cli, data)
