"""A stand-in for libcuda. Its functions are C callbacks, so every argument crosses the real calling convention.

Its memory is the host's. It records each launch and, if `simulate` is set, runs the kernel's PTX in the simulator.
"""

import ctypes
import re
import struct
import threading
from ctypes import c_char_p, c_float, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import ClassVar

import torch
from cuda.bindings import driver as reference

from headrace import simulate
from headrace.runtime import devices
from headrace.runtime.devices import cuda, cuda_abi, streams
from headrace.runtime.kernels import code
from headrace.runtime.launch import dispatch

INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY = 1, 201, 400, 600
ATTRIBUTES = {10: 32, 12: 65536, 13: 1980000, 16: 132, 36: 2619000, 37: 5120, 75: 9, 76: 0, 97: 232448}


@dataclass
class Launch:
    device: int
    grid: tuple
    threads: tuple
    shared: int
    stream: int
    attributes: dict
    params: list

    def unpacked(self, formats):
        return [struct.unpack(format, param)[0] for format, param in zip(formats, self.params, strict=True)]


class DeviceTensor(torch.Tensor):
    """Host memory that says it is on a GPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def get_device(self):
        return self.gpu


class MockDriver:
    sources: ClassVar = {}  # a kernel may outlive the mock under which it was assembled

    def __init__(self, monkeypatch, count=1):
        self.devices, self.simulate = count, False
        self.launches, self.encoded, self.calls = [], [], []
        self.memory, self.functions = {}, []
        self.thread, self.callbacks, self.faults = threading.local(), [], []
        self.clock, self.events, self.cost = 0.0, [], lambda launch: 1.0
        self.capturing, self.recorded, self.idle = set(), {}, True
        self.waits = []  # who waited for which stream, and how many launches there had been
        assemble = code.cached_binary

        def remember(ptx, *how):
            binary = assemble(ptx, *how)
            self.sources[ctypes.cast(binary.cubin, c_void_p).value] = ptx, binary
            return binary

        monkeypatch.setattr(code, "cached_binary", remember)
        monkeypatch.setattr(streams, "torch_on_gpu", lambda: None)
        driver = cuda.Driver(self)
        monkeypatch.setattr(devices, "_probe", lambda: driver)
        dispatch.forget_launchers()

    def tensor(self, tensor, gpu=0):
        moved = tensor.as_subclass(DeviceTensor)
        moved.gpu, storage = gpu, tensor.untyped_storage()
        self.memory[storage.data_ptr()] = storage, storage.nbytes()
        return moved

    def __getitem__(self, name):
        def call(*args):
            self.calls.append(name)
            try:
                return getattr(self, name)(*args) or 0
            except Exception as fault:  # ctypes would only print it
                self.faults.append(fault)
                return 999

        kinds = cuda_abi.SIGNATURES[name]
        self.callbacks.append(ctypes.CFUNCTYPE(c_int, *kinds)(call))
        return ctypes.cast(self.callbacks[-1], ctypes.CDLL(None)._FuncPtr)

    @property
    def context(self):
        return getattr(self.thread, "context", None)

    def cuInit(self, flags):
        return flags

    def cuDriverGetVersion(self, out):
        put(c_int, out, 13000)

    def cuGetErrorName(self, status, out):
        put(c_char_p, out, {1: b"CUDA_ERROR_INVALID_VALUE"}.get(status, b"CUDA_ERROR_UNKNOWN"))

    def cuGetErrorString(self, status, out):
        put(c_char_p, out, b"refused")

    def cuDeviceGetCount(self, out):
        put(c_int, out, self.devices)

    def cuDeviceGet(self, out, index):
        put(c_int, out, index)

    def cuDeviceGetName(self, out, size, device):
        ctypes.memmove(out, b"Mock H100\0", 10)

    def cuDeviceGetAttribute(self, out, which, device):
        put(c_int, out, ATTRIBUTES[which])

    def cuDevicePrimaryCtxRetain(self, out, device):
        put(c_void_p, out, (1 << 40) + device)

    def cuCtxGetCurrent(self, out):
        put(c_void_p, out, self.context)

    def cuCtxSetCurrent(self, context):
        self.thread.context = context

    def cuCtxGetDevice(self, out):
        return put(c_int, out, self.context & 255) if self.context else INVALID_CONTEXT

    def cuCtxSynchronize(self):
        assert self.context

    def cuStreamIsCapturing(self, stream, out):
        assert stream not in (None, 1)
        put(c_int, out, stream in self.capturing)

    def cuStreamWaitEvent(self, stream, event, flags):
        self.waits.append((stream or 0, self.recorded[event], len(self.launches)))

    def cuEventQuery(self, event):
        return 0 if self.idle else NOT_READY

    def cuModuleLoadData(self, out, image):
        assert self.context
        self.functions.append({"context": self.context, "ptx": self.sources[image][0], "shared": 48 << 10})
        put(c_void_p, out, (1 << 44) + len(self.functions) - 1)

    def cuModuleGetFunction(self, out, module, name):
        assert f".entry {name.decode()}" in self.functions[module & 0xFFFF]["ptx"]
        put(c_void_p, out, module)

    def cuFuncGetAttribute(self, out, which, function):
        put(c_int, out, {0: 1024}[which])

    def cuFuncSetAttribute(self, function, which, value):
        self.functions[function & 0xFFFF][{8: "shared", 14: "large clusters"}[which]] = value

    def cuLaunchKernelEx(self, address, handle, pointers, extra):
        assert handle >> 44 == 1 and extra is None
        function, config = self.functions[handle & 0xFFFF], reference.CUlaunchConfig(_ptr=address)
        if self.context != function["context"]:
            return INVALID_HANDLE if self.context else INVALID_CONTEXT
        grid, shared = (config.gridDimX, config.gridDimY, config.gridDimZ), config.sharedMemBytes
        if 0 in grid or max(grid[1:]) > 65535 or shared > function["shared"]:
            return INVALID_VALUE
        entry = re.search(r"\.entry \S+?\s*\((.*?)\)", function["ptx"], re.DOTALL)[1]
        declared = re.findall(r"\.param.*?\.[busf](\d+)\s[^,\[]*(?:\[(\d+)\])?", entry)
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
        params = list(map(ctypes.string_at, (c_void_p * len(sizes)).from_address(pointers or 0), sizes))
        attributes = {given.id.name: given.value.cooperative for given in attributes_of(config)}
        cluster = attributes.get("CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION")  # its first side is the same word
        block = config.blockDimX, config.blockDimY, config.blockDimZ
        launch = Launch(self.context & 255, grid, block, shared, int(config.hStream), attributes, params)
        self.launches.append(launch)
        self.clock += self.cost(launch)
        if self.simulate:
            memory = [simulate.Allocation("memory", start, size) for start, (_, size) in self.memory.items()]
            program = simulate.load(function["ptx"])
            program.launch(grid, params, memory, threads=block[0], shared_bytes=shared, cluster=cluster)
        return 0

    def cuTensorMapEncodeTiled(self, out, dtype, rank, base, extents, pitches, box, steps, *modes):
        interleave, swizzle, _, fill = modes
        extents, pitches = read(c_uint64, extents, rank), read(c_uint64, pitches, rank - 1)
        if not self.context:
            return INVALID_CONTEXT
        assert out % 64 == 0 and read(c_uint, steps, rank) == [1] * rank and interleave == 0
        self.encoded.append((dtype, base, extents, pitches, read(c_uint, box, rank), swizzle, fill))
        ctypes.memmove(out, simulate.encode_tensor_map(*self.encoded[-1]), 128)
        return 0

    def cuPointerGetAttribute(self, out, which, address):
        known = any(start <= address < start + size for start, (_, size) in self.memory.items())
        return put(c_int, out, 0) if known else INVALID_VALUE

    def cuMemAlloc_v2(self, out, size):
        assert self.context
        put(c_uint64, out, self.tensor(torch.empty(size, dtype=torch.uint8)).data_ptr())

    def cuMemFree_v2(self, address):
        del self.memory[address]

    def cuMemcpyHtoD_v2(self, to, source, size):
        ctypes.memmove(to, source, size)

    cuMemcpyDtoH_v2 = cuMemcpyHtoD_v2

    def cuMemcpyDtoDAsync_v2(self, to, source, size, stream):
        ctypes.memmove(to, source, size)

    def cuMemsetD8Async(self, address, byte, size, stream):
        assert self.memory[address][1] >= size

    def cuEventCreate(self, out, flags):
        self.events.append(None)
        put(c_void_p, out, len(self.events))

    def cuEventRecord(self, event, stream):
        self.events[event - 1], self.recorded[event] = self.clock, stream or 0

    def cuEventSynchronize(self, event):
        assert self.events[event - 1] is not None

    def cuEventElapsedTime(self, out, start, end):
        put(c_float, out, self.events[end - 1] - self.events[start - 1])

    def cuEventDestroy_v2(self, event):
        self.events[event - 1] = None


def attributes_of(config):
    """`config.attrs` lists only what was assigned through cuda-bindings."""
    first, size = c_void_p.from_address(config.getPtr() + 40).value, reference.sizeof(reference.CUlaunchAttribute)
    return [reference.CUlaunchAttribute(_ptr=first + i * size) for i in range(config.numAttrs)]


def put(kind, address, value):
    kind.from_address(address).value = value


def read(kind, address, count):
    return list((kind * count).from_address(address))
