# MOVED
from .distributed import process_group as joined  # noqa: F401
