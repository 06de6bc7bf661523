"""From a Python call to a running kernel.

A launch goes through `jit` (the function), `dispatch` (which specialisation), `kernel` (its code, from `store` or the
compiler) and `launcher` (its plan), to `cuda` or `host`.
"""
