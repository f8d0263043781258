"""One step machine, and how torch and OneFlow each show it their tensors and steps."""
