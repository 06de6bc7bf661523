"""Fetching Liger-Kernel and flash-linear-attention, and starting processes that see them."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

REQUIREMENTS = ["liger-kernel==0.8.7", "fla-core==0.6.2", "einops"]
LAUNCHERS = {"triton": [sys.executable], "headrace": [sys.executable, "-m", "headrace", "run"]}


def add_source_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--from", dest="source", type=Path, metavar="DIR", help="where the libraries already are")


def fetch(folder: Path) -> None:
    options = ["--quiet", "--no-deps", "--no-compile", "--target", str(folder)]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *REQUIREMENTS], check=True)


@contextmanager
def environment(source: Path | None) -> Iterator[dict[str, str]]:
    """For processes that import the libraries, and start with empty caches."""
    with tempfile.TemporaryDirectory() as scratch:
        if source is None:
            fetch(source := Path(scratch, "libraries"))
        if not (source / "fla").is_dir():
            sys.exit(f"{source} does not hold the libraries: run tools/score_libraries.py --prepare {source}")
        path = [str(source.resolve()), *filter(None, [os.environ.get("PYTHONPATH")])]
        caches = {"TRITON_CACHE_DIR": f"{scratch}/triton", "HEADRACE_CACHE_DIR": f"{scratch}/headrace"}
        yield {**os.environ, **caches, "PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1"}


def require(compiler: str) -> None:
    import triton

    if triton.__name__ != compiler:
        sys.exit(f"`import triton` did not give {compiler}")
