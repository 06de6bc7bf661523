"""One specialisation of a jit function.

A `source` and options make a `build`, whose `code` comes from the disk cache or the compiler. Users hold it as a
`kernel`, which also loads and launches it.
"""
