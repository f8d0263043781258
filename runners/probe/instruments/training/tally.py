# MOVED
from ...checksums.definition import whole_digest  # noqa: F401
