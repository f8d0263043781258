# MOVED
from tracker.render.figures.run_charts import *  # noqa: F403
