"""Reads the `.wandb` files that the W&B client keeps of each run, online or offline."""
