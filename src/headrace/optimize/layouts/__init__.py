"""Choosing where each tile's elements live."""
