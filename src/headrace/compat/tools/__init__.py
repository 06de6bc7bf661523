"""`triton.tools`, the parent of `tensor_descriptor`."""

from headrace.runtime.arguments import descriptor as tensor_descriptor
