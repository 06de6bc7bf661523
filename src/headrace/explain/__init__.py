"""Saying what the compiler made of a kernel: in a terminal, on a page, in a notebook, or as JSON."""

from headrace.explain.explanation import Explanation
from headrace.explain.report import Failure, Report
from headrace.explain.study import study
