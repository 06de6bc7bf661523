"""Makes `import triton` give Headrace in the child processes of a program that has called `headrace.install()`."""

import sys

import headrace

del sys.modules[__name__]
headrace.install()
