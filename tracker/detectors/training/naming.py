# MOVED
from tracker.analysis.steps import describe_parameters as listed  # noqa: F401
from tracker.analysis.steps import parameter_names as names  # noqa: F401
