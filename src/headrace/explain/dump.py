"""Writing a kernel's IR to a folder after each pass."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from headrace import ir
from headrace.compiler.job import Job
from headrace.compiler.passes import PASSES
from headrace.ir.plan import Guard
from headrace.ir.text import print_kernel
from headrace.targets import Options, Target


class Dump:
    """A watch on one compilation. Its files sort in the order of the passes, and `headrace opt` reads them."""

    def __init__(
        self, root: str, kernel: ir.Kernel, target: Target, options: Options, refused: frozenset[Guard]
    ) -> None:
        text = print_kernel(kernel, locations=True)
        key = hashlib.sha256(repr((text, options, sorted(map(repr, refused)))).encode()).hexdigest()[:8]
        self.folder = Path(root, "-".join([re.sub(r"\W", "_", kernel.name)[:80], target.name, key]))
        self.write("ir", text, "00-source")

    def __call__(self, name: str, job: Job) -> None:
        self.write("ir", print_kernel(job.kernel, locations=True), f"{list(PASSES).index(name) + 1:02}-{name}")

    def write(self, suffix: str, text: str, stem: str = "kernel") -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / f"{stem}.{suffix}").write_text(text, encoding="utf-8")
        except OSError as error:
            raise ir.HeadraceError(f"HEADRACE_DUMP names a folder that cannot be written: {error}") from None
