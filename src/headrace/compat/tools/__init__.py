"""`triton.tools`, the parent of `tensor_descriptor`."""

from headrace.runtime import descriptor as tensor_descriptor
