"""Triton kernels that read all of a GPU's tensors in one launch. Only `kernels` imports Triton."""
