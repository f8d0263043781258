"""`init`, `log` and `finish` in the shape of W&B. It runs inside the job, on top of the probe."""
