"""Choosing how each load and store reaches global memory."""
