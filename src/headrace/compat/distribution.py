"""What `importlib.metadata` says of Triton once Headrace stands in for it."""

from __future__ import annotations

import os
from importlib.metadata import Distribution
from pathlib import Path

import headrace


class TritonDistribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        header = f"Metadata-Version: 2.1\nName: triton\nVersion: {headrace.__version__}\nSummary: Headrace\n"
        return header if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(headrace.__file__).parent.parent / path
