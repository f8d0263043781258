"""Real jobs of the reference trainer, with real faults, for tracker to diagnose."""
