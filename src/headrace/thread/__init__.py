"""Thread IR: what one thread does, in scalar registers, for any vendor."""

from headrace.thread.builder import ThreadBuilder
from headrace.thread.code import Branch, Code, Instr, Kind, Loop, Node, Operand, Reg, Region, Touch, Use
