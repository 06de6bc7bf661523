"""A driver for the real Triton that runs the PTX it compiles in the simulator, on CPU tensors.

Triton's PTX is known to work on hardware, so it is a test of the simulator that Headrace's compiler has no part in.
"""

import dataclasses
import functools
import importlib
import os
import re
import struct
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace import simulate

FORMATS = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}


@dataclasses.dataclass
class SimulatorDriver:
    """The few methods of a driver that launching a kernel calls. Each architecture poses as a device of its own."""

    arch: int
    checks: object = None
    load: object = None
    """Stands in for `simulate.load`."""

    utils = property(lambda self: self)

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": 232448}

    def load_binary(self, name, ptx, shared, device):
        return name, ptx.decode(), 0, 0, 1024

    def fill_tma_descriptor(self, address, swizzle, item_size, dtype_code, box, shape, strides, padding):
        pitches = [stride * item_size for stride in strides[-2::-1]]
        return simulate.encode_tensor_map(dtype_code, address, shape[::-1], pitches, box[::-1], swizzle, bool(padding))

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, ptx, packed, launch_metadata, enter_hook, exit_hook, *arguments):
            driver, ctas = triton.runtime.driver.active, metadata.num_ctas
            scratch = torch.zeros(x * y * z * ctas * metadata.global_scratch_size + 128, dtype=torch.uint8)
            scratch = scratch[-scratch.data_ptr() % 128 :]
            typed = [*flatten(source.signature, arguments, metadata), ("scratch", "*", scratch), ("profile", "i64", 0)]
            params = [pack(kind, value) for _, kind, value in typed]
            named = [*zip(source.signature, arguments, strict=True), ("scratch", scratch)]
            tensors = [(name, value.base if isinstance(value, TensorDescriptor) else value) for name, value in named]
            storages = [(name, value.untyped_storage()) for name, value in tensors if torch.is_tensor(value)]
            memory = [simulate.Allocation(name, storage.data_ptr(), storage.nbytes()) for name, storage in storages]
            program = (driver.load or simulate.load)(ptx)
            program.launch((x * ctas, y, z), params, memory, shared_bytes=metadata.shared, checks=driver.checks)

        return launch


def flatten(signature, arguments, metadata):
    """The name, type and value of each parameter of the PTX kernel."""
    descriptors = iter(getattr(metadata, "tensordesc_meta", None) or [])
    for (name, kind), value in zip(signature.items(), arguments, strict=True):
        if kind.startswith("tensordesc"):
            rank, layout = len(value.shape), next(descriptors, None)
            extents = ["i32"] * rank + ["i64"] * rank
            kinds = ["map", *extents] if layout else ["*", *["i64"] * 2 * rank, "i1", *extents]
            yield from ((name, *part) for part in zip(kinds, make_tensordesc_arg(value, layout), strict=True))
        elif kind != "constexpr":
            yield name, kind, value


def pack(kind, value):
    if kind == "map":
        return value
    return struct.pack("Q", value.data_ptr()) if kind.startswith("*") else struct.pack(FORMATS[kind], value)


def load_with_warp_barriers(ptx):
    """CUTLASS has the warp synchronise before it publishes a tensor map. Triton 3.6 leaves that out."""
    return simulate.load(re.sub(r"@%p\d+ tensormap\.cp_fenceproxy", r"bar.warp.sync -1; \g<0>", ptx))


@functools.cache
def workloads_for_triton():
    """The benchmarks by name, imported afresh so that their `triton` is the real one."""
    modules = ["workload", "gemm", "attention", "recurrent", "streaming"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        for name in modules:
            patch.delitem(sys.modules, name, raising=False)
        registry, *_ = [importlib.import_module(name) for name in modules]
        for name in modules:
            del sys.modules[name]
    return {workload.name: workload for workload in registry.REGISTRY}


@contextmanager
def triton_on_simulator(arch, checks=None, load=None):
    """Within this context, `kernel[grid](...)` compiles for `sm_<arch>` and runs in the simulator."""
    with (
        tempfile.TemporaryDirectory() as cache,  # its binaries are not real, so must not reach the user's cache
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache),
        mock.patch.object(triton.runtime.driver, "_active", SimulatorDriver(arch, checks, load)),
        mock.patch.object(CUDABackend, "make_cubin", lambda self, ptx, *_: ptx.encode()),
    ):
        yield
