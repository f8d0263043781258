"""Models that run beside the trained one: rollout engines, target networks, averages, teachers."""
