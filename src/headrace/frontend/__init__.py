"""From the source of a jit function to tile IR."""

from headrace.frontend.arguments import Aggregate, Argument, Constexpr, Descriptor, Scalar
from headrace.frontend.kernel import build
from headrace.frontend.parameters import KernelParam
from headrace.frontend.source import ConstexprFunction, JitSource, Source, constexpr_function
from headrace.language._trace import StaticAssertionError
