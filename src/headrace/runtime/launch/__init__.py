"""The path of a call: `dispatch` finds its specialisation's `launcher`, which ends in an engine of `gpu` or `host`.

The first two are generated Python, so that a warm launch runs only the lines that its own kernel needs.
"""
