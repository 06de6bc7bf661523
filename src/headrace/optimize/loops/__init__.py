"""Changing the shape of loops, and what they carry."""
