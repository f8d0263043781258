"""Where a checkpoint came from: its file's tensors, matched to the saves that runs recorded."""
