import pytest

from tests.frameworks.comparison import Recorder


@pytest.fixture(scope="session")
def recorder(tmp_path_factory):
    recorder = Recorder(tmp_path_factory.mktemp("comparisons"))
    yield recorder
    recorder.close()
