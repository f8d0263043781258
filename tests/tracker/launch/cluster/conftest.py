import tempfile

import pytest


@pytest.fixture
def own_spools(tmp_path, monkeypatch):
    """Keeps a test's spools to itself: `tracker sync` ships every one that it finds."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
