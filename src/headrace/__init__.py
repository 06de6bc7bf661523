"""A GPU compiler for unmodified Triton kernels."""
