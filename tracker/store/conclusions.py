# MOVED
from tracker.store.assessment_rows import *  # noqa: F403
from tracker.store.assessment_rows import AssessmentRows as Conclusions  # noqa: F401
