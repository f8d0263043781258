# MOVED
from tracker.logs.folder import RunFolder

mark_deleted, was_deleted = RunFolder.mark_deleted, RunFolder.was_deleted
