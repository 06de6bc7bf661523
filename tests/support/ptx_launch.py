"""Small PTX kernels on NumPy arrays, run in the simulator or, with nothing of Headrace's in between, on a GPU."""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from headrace import simulate

ELEMENT_CODES = {"uint8": 0, "uint16": 1, "uint32": 2, "int32": 3, "uint64": 4, "int64": 5}
ELEMENT_CODES |= {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}


@dataclass
class Box:
    """A tensor map of one of a job's buffers. Extents go outermost first."""

    buffer: int
    box: tuple
    swizzle: int = 0
    nan: bool = False
    shape: tuple | None = None
    """Defaults to the whole buffer."""
    code: int | None = None

    def arguments(self, array, address):
        code = ELEMENT_CODES[array.dtype.name] if self.code is None else self.code
        dims, swizzle = (self.shape or array.shape)[::-1], (0, 32, 64, 128).index(self.swizzle)
        return code, address, dims, array.strides[-2::-1], self.box[::-1], swizzle, self.nan


@dataclass
class Job:
    ptx: str
    buffers: list
    arguments: list | None = None
    """Each is the number of a buffer, a `Box` or bytes. The default is every buffer."""
    grid: int = 1
    shared: int = 0

    def params(self, addresses, encode):
        def pack(argument):
            if isinstance(argument, Box):
                return encode(*argument.arguments(self.buffers[argument.buffer], addresses[argument.buffer]))
            return argument if isinstance(argument, bytes) else addresses[argument].to_bytes(8, "little")

        return [pack(argument) for argument in self.arguments or range(len(self.buffers))]


def kernel(body, buffers="out", threads=32, cluster=1, maps="", header=""):
    """A whole module. `%name` points at each buffer or map, `%t` is the thread and `%smem` is shared memory."""
    params = [f".param .u64 {name}" for name in buffers.split()]
    params += [f".param .align 64 .b8 {name}[128]" for name in maps.split()]
    pointers = [f".reg .b64 %{name}; ld.param.u64 %{name}, [{name}];" for name in buffers.split()]
    pointers += [f".reg .b64 %{name}; cvta.param.u64 %{name}, {name};" for name in maps.split()]
    return f""".version 8.7
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 smem[];
{header}
.visible .entry test({", ".join(params)}) .reqntid {threads} {f".reqnctapercluster {cluster}" * (cluster > 1)}
{{
.reg .pred %p<16>, %first; .reg .b16 %h<16>; .reg .b32 %r<160>, %t, %smem; .reg .b64 %d<32>;
{" ".join(pointers)}
mov.u32 %t, %tid.x; mov.u32 %smem, smem; setp.eq.u32 %first, %t, 0;
{body}
ret;
}}
"""


def aligned_copy(array):
    raw = np.empty(array.nbytes + 128, np.uint8)
    copy = raw[-raw.ctypes.data % 128 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_in_simulator(job, **checks):
    """The job's buffers, afterwards."""
    buffers = [aligned_copy(buffer) for buffer in job.buffers]
    memory = [simulate.Allocation(f"buffer{i}", b.ctypes.data, b.nbytes) for i, b in enumerate(buffers)]
    params = job.params([allocation.address for allocation in memory], simulate.encode_tensor_map)
    program = simulate.load(job.ptx)
    program.launch((job.grid, 1, 1), params, memory, shared_bytes=job.shared, checks=simulate.Checks(**checks))
    return buffers


@functools.cache
def assemble(ptx):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx)
        done = subprocess.run(["ptxas", "-arch=sm_90a", "k.ptx", "-o", "k.cubin"], cwd=folder, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return Path(folder, "k.cubin").read_bytes()


def _ok(result):
    assert result[0] == 0, result[0].name
    return result[-1]


@functools.cache
def hopper():
    """The CUDA driver with a current context, if there is a Hopper GPU and a ptxas."""
    try:
        from cuda.bindings import driver

        _ok(driver.cuInit(0))
        device = _ok(driver.cuDeviceGet(0))
    except Exception:
        return None
    major = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    if _ok(driver.cuDeviceGetAttribute(major, device)) != 9 or not shutil.which("ptxas"):
        return None
    _ok(driver.cuCtxSetCurrent(_ok(driver.cuDevicePrimaryCtxRetain(device))))
    return driver


def _encode_for_gpu(code, address, dims, strides, box, swizzle, nan):
    cu = hopper()
    encoded = cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType(code),
        len(dims),
        address,
        [cu.cuuint64_t(extent) for extent in dims],
        [cu.cuuint64_t(stride) for stride in strides or [16]],
        [cu.cuuint32_t(extent) for extent in box],
        [cu.cuuint32_t(1) for _ in box],
        cu.CUtensorMapInterleave(0),
        cu.CUtensorMapSwizzle(swizzle),
        cu.CUtensorMapL2promotion(0),
        cu.CUtensorMapFloatOOBfill(int(nan)),
    )
    return ctypes.string_at(_ok(encoded).getPtr(), 128)


def run_on_gpu(job):
    cu, buffers = hopper(), [aligned_copy(buffer) for buffer in job.buffers]
    name, threads = re.search(r"\.entry (\w+)", job.ptx)[1], int(re.search(r"\.reqntid (\d+)", job.ptx)[1])
    module = _ok(cu.cuModuleLoadData(assemble(job.ptx)))
    function = _ok(cu.cuModuleGetFunction(module, name.encode()))
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _ok(cu.cuFuncSetAttribute(function, limit, job.shared))
    addresses = [int(_ok(cu.cuMemAlloc(buffer.nbytes))) for buffer in buffers]
    for address, buffer in zip(addresses, buffers, strict=True):
        _ok(cu.cuMemcpyHtoD(address, buffer.ctypes.data, buffer.nbytes))
    values = [aligned_copy(np.frombuffer(data, np.uint8)) for data in job.params(addresses, _encode_for_gpu)]
    pointers = np.array([value.ctypes.data for value in values], np.uint64)
    _ok(cu.cuLaunchKernel(function, job.grid, 1, 1, threads, 1, 1, job.shared, 0, pointers.ctypes.data, 0))
    _ok(cu.cuCtxSynchronize())
    for address, buffer in zip(addresses, buffers, strict=True):
        _ok(cu.cuMemcpyDtoH(buffer.ctypes.data, address, buffer.nbytes))
        _ok(cu.cuMemFree(address))
    _ok(cu.cuModuleUnload(module))
    return buffers
