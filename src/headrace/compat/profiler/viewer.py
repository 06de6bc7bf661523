"""`triton.profiler.viewer`: reading a profile, and printing it as a tree."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

__all__ = ["parse", "print_tree"]

FORMAT = 1  # of the file
Tree = list[tuple[list[str], dict[str, float]]]

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_PREFIXES = {"": 1, "g": 1e9, "t": 1e12}


def parse(metrics: Sequence[str], filename: str) -> tuple[Tree, list[str]]:
    """A metric is one that was recorded, "count", or derived, such as "time/ms", "avg_time/us" or "tflop16/s"."""
    profile = json.loads(Path(filename).read_bytes())
    if not isinstance(profile, dict) or profile.get("format") != FORMAT:
        raise ValueError(f"{filename} is not a profile in Headrace's format {FORMAT}")
    spans = profile["spans"]
    return [(path, {metric: _derive(metric, totals) for metric in metrics}) for path, totals in spans], list(metrics)


def _derive(metric: str, totals: Mapping[str, float]) -> float:
    if span := re.fullmatch(r"(avg_)?time/(s|ms|us|ns)", metric):
        return totals["time"] * _PER_SECOND[span[2]] / (totals["count"] if span[1] else 1)
    if rate := re.fullmatch(r"([gt]?)(flop|byte)(\d*)/s", metric):
        return totals.get(f"{rate[2]}s{rate[3]}", math.nan) / _PREFIXES[rate[1]] / (totals["time"] or math.nan)
    return totals.get(metric, math.nan)


def print_tree(tree: Tree, metrics: Sequence[str], depth: int = 100) -> None:
    print(*(f"{metric:>12}" for metric in metrics))
    for path, values in tree:
        if len(path) <= depth:
            print(*(f"{values[metric]:12.3f}" for metric in metrics), "  " * len(path) + path[-1])
