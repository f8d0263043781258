import tarfile

import pytest


@pytest.fixture
def unpack(tmp_path):
    """Puts a sample's data folder where the `data` fixture expects one."""

    def unpack(sample):
        with tarfile.open(sample) as archive:
            archive.extractall(tmp_path, filter="data")
        return tmp_path

    return unpack
