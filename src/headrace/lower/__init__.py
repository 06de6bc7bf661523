"""From tile ops to thread ops: the rules that every vendor shares, shared-memory allocation and barriers."""

from headrace.lower.context import Lowering, Machine, Rules
from headrace.lower.kernel import COMMON_RULES, Lowered, lower_kernel
