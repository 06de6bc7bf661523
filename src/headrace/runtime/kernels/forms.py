"""`kernel.asm` and `kernel.metadata`: a build, in the forms that Triton's users read."""

from __future__ import annotations

import dataclasses
from collections import namedtuple
from collections.abc import Iterator, Mapping
from typing import Any

from headrace.backends.amd.assembler import assembly
from headrace.runtime.kernels.build import Build
from headrace.runtime.kernels.target import GPUTarget
from headrace.runtime.options import LaunchOptions

_TRITON_NAMES = {"ttir": "tile", "ttgir": "scheduled"}

KernelMetadata = namedtuple(  # type: ignore[misc]
    "KernelMetadata",
    ["name", "hash", "target", "shared", "threads", "cluster_dims", "global_scratch_size"]
    + [field.name for field in dataclasses.fields(LaunchOptions)],
)


def metadata_of(build: Build) -> Any:
    plan = build.code.plan
    facts = plan.entry, build.hash, GPUTarget.of(build.target), plan.shared_bytes, plan.threads, (plan.cluster, 1, 1)
    return KernelMetadata._make([*facts, plan.scratch_bytes, *vars(build.options).values()])


class Forms(Mapping[str, Any]):
    """A kernel at each step of its way. "ttir" and "ttgir" also work, and give Headrace's IRs of those steps."""

    def __init__(self, build: Build) -> None:
        self._build = build
        self._assembled = ["cubin"] if build.target.language == "ptx" else ["amdgcn", "hsaco"]

    def __getitem__(self, name: str) -> Any:
        if name not in self._assembled:
            return self._build.code.texts[_TRITON_NAMES.get(name, name)]
        return assembly(self._build.assembly, self._build.target) if name == "amdgcn" else self._build.binary.cubin

    def __iter__(self) -> Iterator[str]:
        return iter([*self._build.code.texts, *self._assembled])

    def __len__(self) -> int:
        return len(self._build.code.texts) + len(self._assembled)
