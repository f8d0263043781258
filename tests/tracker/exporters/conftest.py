from tests.tracker.importers.conftest import colleague, tracker  # noqa: F401
