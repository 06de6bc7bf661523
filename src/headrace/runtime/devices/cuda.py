"""NVIDIA's driver, called through ctypes: that costs less than cuda-bindings does, both to import and to call."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cached_property
from typing import Any

from headrace.ir import OutOfResources
from headrace.runtime.devices import cuda_abi as abi
from headrace.runtime.devices import streams
from headrace.runtime.devices.cuda_abi import CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B
from headrace.runtime.errors import DriverError
from headrace.targets import TARGETS, Target, target_named

_GEOMETRY = {n: struct.Struct(f"{n}Q{n - 1}Q{n}I{n}I") for n in range(1, 6)}  # extents, pitches, box and steps
_ONES = (1,) * max(_GEOMETRY)
_LARGE_TENSOR_BIT = 1 << 85
_PORTABLE_CLUSTER = 8  # CTAs
_SMALL_TENSOR = 128 << 10  # bytes
_UNKNOWN_EXTENT = 1 << 30  # or more: an axis of an inferred box that no mask bounds


def open_library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


class Driver:
    """The library, initialised."""

    def __init__(self, library: Any) -> None:
        self._declare(library, abi.SIGNATURES)
        # These two go without argtypes, which cost a microsecond: every pointer must be a ctypes object.
        self.launch, self.encode = library["cuLaunchKernelEx"], library["cuTensorMapEncodeTiled"]
        self.call("cuInit", 0)
        self.devices = [Device(self, index) for index in range(self.get(c_int, "cuDeviceGetCount"))]

    def _declare(self, library: Any, signatures: Mapping[str, tuple[Any, ...]]) -> None:
        self._functions = {name: library[name] for name in signatures}
        for name, function in self._functions.items():
            function.argtypes = signatures[name]

    def describe(self) -> str:
        """Its release. One that is too old for our binaries is an error."""
        major, minor = divmod(self.get(c_int, "cuDriverGetVersion"), 1000)
        if major < 13:
            raise DriverError(
                f"the driver is for CUDA {major}.{minor // 10}, and Headrace's ptxas is of CUDA 13: install driver "
                "release 580 or later, or on a data centre GPU NVIDIA's cuda-compat package for CUDA 13"
            )
        return f"driver for CUDA {major}.{minor // 10}"

    def attempt(self, name: str, *args: object) -> int:
        return self._functions[name](*args)

    def call(self, name: str, *args: object) -> None:
        if status := self.attempt(name, *args):
            raise self.error(status, name)

    def get(self, kind: Any, name: str, *args: object) -> Any:
        """Call a function whose first parameter receives its result."""
        result = kind()
        self.call(name, byref(result), *args)
        return result.value

    def error(self, status: int, doing: str) -> DriverError:
        name, meaning = c_char_p(b"an unknown error"), c_char_p()
        self.attempt("cuGetErrorName", status, byref(name))
        self.attempt("cuGetErrorString", status, byref(meaning))
        return DriverError(f"{doing} failed: {(name.value or b'').decode()}: {(meaning.value or b'').decode()}")

    def current_index(self) -> int:
        """The device that the caller has chosen, through PyTorch if that is in use."""
        if torch := streams.torch_on_gpu():
            return torch._C._cuda_getDevice()
        handle = c_int()
        if self.attempt("cuCtxGetDevice", byref(handle)):
            return 0
        return next(device.index for device in self.devices if device.handle == handle.value)

    def index_holding(self, address: int) -> int | None:
        """The device that an address belongs to, or None for ordinary host memory."""
        index = c_int(-1)
        failed = self.attempt("cuPointerGetAttribute", byref(index), abi.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        return None if failed or index.value < 0 else index.value


class Device:
    """One GPU, and its primary context, which PyTorch and all other users of CUDA's runtime share."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver, self.index = driver, index
        self.handle: int = driver.get(c_int, "cuDeviceGet", index)

    def attribute(self, which: int) -> int:
        return self.driver.get(c_int, "cuDeviceGetAttribute", which, self.handle)

    @cached_property
    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        self.driver.call("cuDeviceGetName", text, len(text), self.handle)
        return text.value.decode()

    @cached_property
    def arch(self) -> int:
        major = self.attribute(abi.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        return 10 * major + self.attribute(abi.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)

    @cached_property
    def multiprocessors(self) -> int:
        return self.attribute(abi.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)

    @cached_property
    def target(self) -> Target:
        try:
            return target_named(name := f"sm_{self.arch}")
        except ValueError:
            raise DriverError(f"{self.name} is an {name}, and Headrace compiles for {', '.join(TARGETS)}") from None

    @cached_property
    def _context(self) -> int:
        return self.driver.get(c_void_p, "cuDevicePrimaryCtxRetain", self.handle)

    @contextmanager
    def current(self) -> Iterator[Driver]:
        """Make the context current. A thread that had none keeps it, as it would after any call to CUDA's runtime."""
        before = self.driver.get(c_void_p, "cuCtxGetCurrent")
        self.driver.call("cuCtxSetCurrent", self._context)
        try:
            yield self.driver
        finally:
            if before:
                self.driver.call("cuCtxSetCurrent", before)

    def load(self, cubin: bytes, entry: str, threads: int, shared_bytes: int, cluster: int = 1) -> int:
        """The handle of a kernel. Its module is never unloaded, since a captured graph may still launch it."""
        self._check_room(shared_bytes)
        with self.current() as driver:
            try:
                module = driver.get(c_void_p, "cuModuleLoadData", cubin)
            except DriverError:
                driver.describe()  # an old driver is the likely cause, and gets an error of its own
                raise
            function = driver.get(c_void_p, "cuModuleGetFunction", module, entry.encode())
            limit = driver.get(c_int, "cuFuncGetAttribute", abi.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
            if threads > limit:
                raise OutOfResources(threads, limit, "threads")
            driver.call(
                "cuFuncSetAttribute", function, abi.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes
            )
            if cluster > _PORTABLE_CLUSTER:
                driver.call("cuFuncSetAttribute", function, abi.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        return function

    def _check_room(self, shared_bytes: int) -> None:
        if shared_bytes > (limit := self.attribute(abi.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)):
            raise OutOfResources(shared_bytes, limit, "shared memory")

    def encode_tensor_map(
        self,
        dtype: int,
        address: int,
        extents: Sequence[int],
        pitches: Sequence[int],
        box: Sequence[int],
        swizzle: int,
        pad_nan: bool,
    ) -> bytes:
        """Axes go innermost first. `pitches` are the strides of the others, in bytes. The codes are the driver's."""
        rank, (space, result, address_of, arrays) = len(extents), _encoding.parts
        _GEOMETRY[rank].pack_into(space, 0, *extents, *pitches, *box, *_ONES[:rank])
        # Fetching 256 bytes at a time gains nothing on an H200, and costs 3% where memory is the limit.
        modes = CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, +pad_nan
        args = address_of, dtype, rank, c_void_p(address), *arrays[rank], *modes
        if self.driver.encode(*args):  # perhaps only because this thread has no context
            with self.current() as driver:
                driver.call("cuTensorMapEncodeTiled", *args)
        return _mended(result.raw, extents, pitches) if self.arch >= 100 else result.raw

    def synchronize(self) -> None:
        with self.current() as driver:
            driver.call("cuCtxSynchronize")


def _mended(encoded: bytes, extents: Sequence[int], pitches: Sequence[int]) -> bytes:
    """On Blackwell, the driver sets a bit that makes TMA fault now and then if the allocation is small (NVIDIA's notes
    for release 595.71.05). A tensor that is small, or whose size is not known, gets it cleared."""
    span = sum((extent - 1) * pitch for extent, pitch in zip(extents, (1, *pitches), strict=True))
    if span >= _SMALL_TENSOR and max(extents) < _UNKNOWN_EXTENT:
        return encoded
    return (int.from_bytes(encoded, "little") & ~_LARGE_TENSOR_BIT).to_bytes(len(encoded), "little")


class _Encoding(threading.local):
    """For each thread, the arrays that describe a tensor map, their addresses for each rank, and room for the map."""

    def __init__(self) -> None:
        size = abi.TENSOR_MAP_BYTES
        space = ctypes.create_string_buffer(4 * size)
        start = ctypes.addressof(space)
        result = (ctypes.c_char * size).from_buffer(space, 2 * size + -start % size)
        arrays = {n: [c_void_p(start + at) for at in (0, 8 * n, 16 * n - 8, 20 * n - 8)] for n in _GEOMETRY}
        self.parts = space, result, c_void_p(ctypes.addressof(result)), arrays


_encoding = _Encoding()
