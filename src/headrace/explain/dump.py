"""Writing a kernel's IR to a folder after each pass."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from headrace import ir
from headrace._version import release
from headrace.compiler.job import Job
from headrace.compiler.passes import PASSES
from headrace.ir.plan import Guard
from headrace.ir.text import print_kernel
from headrace.targets import Options, Target

HEADER = re.compile(r"// Headrace (\S+): --target (\w+) --num-warps (\d+) --num-stages (\d+)")
"""The first line of each file of IR: the release that wrote it, and what it was being compiled for."""


class Dump:
    """A watch on one compilation. Its files sort in the order of the passes, and `headrace opt` reads them."""

    def __init__(
        self, root: str, kernel: ir.Kernel, target: Target, options: Options, refused: frozenset[Guard]
    ) -> None:
        text = print_kernel(kernel, locations=True)
        key = hashlib.sha256(repr((text, options, sorted(map(repr, refused)))).encode()).hexdigest()[:8]
        self.folder = Path(root, "-".join([re.sub(r"\W", "_", kernel.name)[:80], target.name, key]))
        flags = f"--target {target.name} --num-warps {options.num_warps} --num-stages {options.num_stages}"
        self._header = f"// Headrace {release}: {flags}\n"
        self.write("ir", self._header + text, "00-source")

    def __call__(self, name: str, job: Job) -> None:
        text = print_kernel(job.kernel, locations=True)
        self.write("ir", self._header + text, f"{list(PASSES).index(name) + 1:02}-{name}")

    def write(self, suffix: str, text: str, stem: str = "kernel") -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / f"{stem}.{suffix}").write_text(text, encoding="utf-8")
        except OSError as error:
            raise ir.HeadraceError(f"HEADRACE_DUMP names a folder that cannot be written: {error}") from None
