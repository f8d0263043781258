"""Exact digests and norms of tensors. `definition` says what they are; `dispatch` takes them."""
