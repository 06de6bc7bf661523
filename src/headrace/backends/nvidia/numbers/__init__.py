"""Arithmetic, casts and the math library."""
