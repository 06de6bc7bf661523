"""The part of the simulator that knows no instruction set: threads, scheduling, memory and happens-before.

A front end decodes its text into a `code.Kernel`, a list of closures over NumPy vectors with one element for each
thread of a block. `grid` runs the blocks, `block` decides which threads go next, and `order` and `shadow` decide
whether what they did would have been right in every other order too.
"""
