"""Triton's module paths, and the parts of its interface that exist only for those who call them."""
