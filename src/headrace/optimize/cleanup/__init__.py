"""Rewrites that only ever make a kernel smaller, and run between the others."""
