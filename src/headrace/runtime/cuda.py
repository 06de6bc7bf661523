"""NVIDIA's driver, called through ctypes: that costs less than cuda-bindings does, both to import and to call."""

from __future__ import annotations

import ctypes
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cache, cached_property
from typing import Any

from headrace.ir import OutOfResources
from headrace.runtime.errors import DriverError
from headrace.targets import TARGETS, Target

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (c_void_p,),
    "cuGetErrorName": (c_int, c_void_p),
    "cuGetErrorString": (c_int, c_void_p),
    "cuDeviceGetCount": (c_void_p,),
    "cuDeviceGet": (c_void_p, c_int),
    "cuDeviceGetName": (c_void_p, c_int, c_int),
    "cuDeviceGetAttribute": (c_void_p, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuCtxGetCurrent": (c_void_p,),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxGetDevice": (c_void_p,),
    "cuCtxSynchronize": (),
    "cuStreamSynchronize": (c_void_p,),
    "cuModuleLoadData": (c_void_p, c_void_p),
    "cuModuleGetFunction": (c_void_p, c_void_p, c_char_p),
    "cuFuncGetAttribute": (c_void_p, c_int, c_void_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuLaunchKernelEx": (c_void_p, c_void_p, c_void_p, c_void_p),
    "cuTensorMapEncodeTiled": (c_void_p, c_int, c_uint, *[c_void_p] * 5, *[c_int] * 4),
    "cuPointerGetAttribute": (c_void_p, c_int, c_uint64),
    "cuMemAlloc_v2": (c_void_p, c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemcpyHtoD_v2": (c_uint64, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuMemsetD8Async": (c_uint64, c_ubyte, c_size_t, c_void_p),
    "cuEventCreate": (c_void_p, c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuEventElapsedTime": (c_void_p, c_void_p, c_void_p),
    "cuEventDestroy_v2": (c_void_p,),
}

# The constants have their names in cuda.h, against which a test checks them.
CUDA_ERROR_INVALID_CONTEXT = 201
CUDA_ERROR_INVALID_HANDLE = 400
CU_DEVICE_ATTRIBUTE_WARP_SIZE = 10
CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK = 12
CU_DEVICE_ATTRIBUTE_CLOCK_RATE = 13
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE = 36
CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH = 37
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_LAUNCH_ATTRIBUTE_COOPERATIVE = 2
CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
CU_TENSOR_MAP_INTERLEAVE_NONE = 0
CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2
CU_TENSOR_MAP_L2_PROMOTION_L2_256B = 3

CONFIG_FORMAT = "7IPPI0P"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes and their number
ATTRIBUTE_FORMAT = "i4xi60x"  # CUlaunchAttribute, for those whose value is an int
TENSOR_MAP_BYTES = 128
_GEOMETRY = {n: struct.Struct(f"{n}Q{n - 1}Q{n}I{n}I") for n in range(1, 6)}  # extents, pitches, box and steps
_ONES = (1,) * max(_GEOMETRY)


def _open_library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


class Driver:
    """The library, initialised."""

    def __init__(self, library: Any) -> None:
        self._functions = {name: library[name] for name in SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes = SIGNATURES[name]
        # These two go without argtypes, which cost a microsecond: every pointer must be a ctypes object.
        self.launch, self.encode = library["cuLaunchKernelEx"], library["cuTensorMapEncodeTiled"]
        self.call("cuInit", 0)
        self.devices = [Device(self, index) for index in range(self.get(c_int, "cuDeviceGetCount"))]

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
        if torch := torch_on_gpu():
            return torch._C._cuda_getDevice()
        handle = c_int()
        if self.attempt("cuCtxGetDevice", byref(handle)):
            return 0
        return next(device.index for device in self.devices if device.handle == handle.value)

    def index_holding(self, address: int) -> int | None:
        """The device that an address belongs to, or None for ordinary host memory."""
        index = c_int(-1)
        failed = self.attempt("cuPointerGetAttribute", byref(index), CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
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
        major = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        return 10 * major + self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)

    @cached_property
    def multiprocessors(self) -> int:
        return self.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)

    @cached_property
    def target(self) -> Target:
        if (name := f"sm_{self.arch}") not in TARGETS:
            raise DriverError(f"{self.name} is an {name}, and Headrace compiles for {', '.join(TARGETS)}")
        return TARGETS[name]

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

    def load(self, cubin: bytes, entry: str, threads: int, shared_bytes: int) -> int:
        """The handle of a kernel. Its module is never unloaded, since a captured graph may still launch it."""
        if shared_bytes > (limit := self.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)):
            raise OutOfResources(shared_bytes, limit, "shared memory")
        with self.current() as driver:
            module = driver.get(c_void_p, "cuModuleLoadData", cubin)
            function = driver.get(c_void_p, "cuModuleGetFunction", module, entry.encode())
            limit = driver.get(c_int, "cuFuncGetAttribute", CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
            if threads > limit:
                raise OutOfResources(threads, limit, "threads")
            driver.call("cuFuncSetAttribute", function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        return function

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
        # Fetching 256 bytes at a time brings in the next box's rows too, unless rows straddle such pieces.
        promotion = (
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B if pitches and pitches[0] % 256 else CU_TENSOR_MAP_L2_PROMOTION_L2_256B
        )
        modes = CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, +pad_nan
        args = address_of, dtype, rank, c_void_p(address), *arrays[rank], *modes
        if self.driver.encode(*args):  # perhaps only because this thread has no context
            with self.current() as driver:
                driver.call("cuTensorMapEncodeTiled", *args)
        return result.raw

    def synchronize(self) -> None:
        with self.current() as driver:
            driver.call("cuCtxSynchronize")

    def milliseconds(self, run: Callable[[], object], prepare: Callable[[], object], repeats: int) -> list[float]:
        """The time that each of some runs takes on the current stream. `prepare` is called before each, untimed."""
        stream = stream_finder()(self.index)
        with self.current() as driver:
            events = [driver.get(c_void_p, "cuEventCreate", 0) for _ in range(2 * repeats)]
            spans = list(zip(events[::2], events[1::2], strict=True))
            try:
                for start, end in spans:
                    prepare()
                    driver.call("cuEventRecord", start, stream)
                    run()
                    driver.call("cuEventRecord", end, stream)
                driver.call("cuCtxSynchronize")
                return [driver.get(c_float, "cuEventElapsedTime", start, end) for start, end in spans]
            finally:
                for event in events:
                    driver.attempt("cuEventDestroy_v2", event)


class _Encoding(threading.local):
    """For each thread, the arrays that describe a tensor map, their addresses for each rank, and room for the map."""

    def __init__(self) -> None:
        space = ctypes.create_string_buffer(4 * TENSOR_MAP_BYTES)
        start = ctypes.addressof(space)
        result = (ctypes.c_char * TENSOR_MAP_BYTES).from_buffer(space, 2 * TENSOR_MAP_BYTES + -start % TENSOR_MAP_BYTES)
        arrays = {n: [c_void_p(start + at) for at in (0, 8 * n, 16 * n - 8, 20 * n - 8)] for n in _GEOMETRY}
        self.parts = space, result, c_void_p(ctypes.addressof(result)), arrays


_encoding = _Encoding()


class Frame(threading.local):
    """For each thread, a buffer that holds a launch's configuration and then its parameters, and their addresses."""

    def __init__(self, formats: Sequence[str]) -> None:
        whole = CONFIG_FORMAT + "".join(formats)
        buffer = ctypes.create_string_buffer(struct.calcsize(whole))
        ends = [struct.calcsize(CONFIG_FORMAT + "".join(formats[: i + 1])) for i in range(len(formats))]
        starts = [ctypes.addressof(buffer) + end - struct.calcsize(f) for end, f in zip(ends, formats, strict=True)]
        self.parts = buffer, (c_void_p * len(formats))(*starts)


@cache
def launch_attributes(cooperative: bool, dependent: bool) -> tuple[ctypes.Array[ctypes.c_char], int]:
    """An array of CUlaunchAttribute that lives for ever, and its length."""
    names = [CU_LAUNCH_ATTRIBUTE_COOPERATIVE] * cooperative
    names += [CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION] * dependent
    return ctypes.create_string_buffer(b"".join(struct.pack(ATTRIBUTE_FORMAT, name, 1) for name in names)), len(names)


def torch_on_gpu() -> Any:
    torch = sys.modules.get("torch")
    return torch if hasattr(getattr(torch, "_C", None), "_cuda_getCurrentRawStream") else None


def _default_stream(index: int) -> int:
    return 0


def stream_finder() -> Callable[[int], int]:
    """A function from a device's index to the caller's current stream on it."""
    torch = torch_on_gpu()
    return torch._C._cuda_getCurrentRawStream if torch else _default_stream


@cache
def _probe() -> Driver | str:
    """The driver, or the reason why no GPU can be used."""
    try:
        found = Driver(_open_library())
    except OSError:
        return _probe_hip() or "found no libcuda.so.1: install NVIDIA's driver, release 580 or later"
    except AttributeError as missing:
        return f"NVIDIA's driver is too old ({missing}): install release 580 or later"
    except DriverError as failure:
        return _probe_hip() or str(failure)
    return found if found.devices else _probe_hip() or "NVIDIA's driver sees no GPU"


def _probe_hip() -> Driver | str | None:
    """On a machine with no NVIDIA GPU, AMD's runtime stands in. None if there is none."""
    from headrace.runtime import hip

    try:
        found = hip.Driver(hip.open_library())
    except OSError:
        return None
    except (AttributeError, DriverError) as failure:
        return f"AMD's runtime cannot be used ({failure}): it needs a GPU, and ROCm 6 or later"
    return found if found.devices else "AMD's runtime sees no GPU"


def is_available() -> bool:
    return isinstance(_probe(), Driver)


def driver() -> Driver:
    found = _probe()
    if isinstance(found, str):
        raise DriverError(found)
    return found


def device(index: int | None = None) -> Device:
    """The device with this index, or the current one."""
    found = driver()
    return found.devices[found.current_index() if index is None else index]
