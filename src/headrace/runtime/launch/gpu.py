"""The engines for a kernel that is loaded on a device."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from headrace.ir.plan import LaunchPlan
from headrace.runtime.devices import Device, streams
from headrace.runtime.devices import cuda_abi as abi
from headrace.runtime.errors import ArgumentTypeError, LaunchError
from headrace.runtime.launch.launcher import Submission, checked_grid
from headrace.runtime.launch.packing import packing

_CONFIG_FIELDS = 10  # of `abi.CONFIG_FORMAT`, with which every frame starts


class _DeviceEngine:
    def __init__(self, device: Device, plan: LaunchPlan) -> None:
        self.plan, self.place, self.current_stream = plan, device.index, streams.finder()
        self.encode_tensor_map, self.multiprocessors = device.encode_tensor_map, device.multiprocessors
        self.busy_multiprocessors = self.multiprocessors
        self._device = device

    def _submission(self, config: Sequence[object], values: Sequence[str], last: str, **names: object) -> Submission:
        """Fill this thread's frame, then run the line `last`, which sees `buffer`, `pointers` and `names`."""
        formats, expressions, scope = packing(self.plan, values)
        lines = [
            "buffer, pointers = frame.parts",
            f"try: pack(buffer, 0, {', '.join(map(str, [*config, *expressions]))})",
            "except (PackError, TypeError, OverflowError) as error: unpackable(name, grid, error)",
            last,
        ]
        scope |= {"frame": abi.Frame(formats), "pack": struct.Struct(abi.CONFIG_FORMAT + "".join(formats)).pack_into}
        return Submission(lines, scope | {"PackError": struct.error, "unpackable": _unpackable} | names)


class Gpu(_DeviceEngine):
    """For NVIDIA's driver."""

    def __init__(self, device: Device, function: int, plan: LaunchPlan, cooperative: bool, dependent: bool) -> None:
        super().__init__(device, plan)
        self._function, self._attributes = ctypes.c_void_p(function), abi.launch_attributes(cooperative, dependent)

    def submit(self, blocks: Sequence[str], values: Sequence[str], arrays: Sequence[str]) -> Submission:
        plan, driver, (attributes, count) = self.plan, self._device.driver, self._attributes
        listed = ctypes.addressof(attributes) if count or plan.paired_if else 0
        used = f"{count} + paired" if plan.paired_if else count
        call = "launch(buffer, function, pointers, None)"
        if len(driver.devices) > 1:
            call = f"{call} if current_index() == {self.place} else {abi.CUDA_ERROR_INVALID_CONTEXT}"
        return self._submission(
            [*blocks, plan.threads, 1, 1, plan.shared_bytes, "stream", listed, used],
            values,
            f"if status := {call}: recover(name, grid, status, buffer, pointers)",
            launch=driver.launch,
            function=self._function,
            current_index=driver.current_index,
            recover=self._recover,
        )

    def _recover(self, name: str, grid: Any, status: int, buffer: object, pointers: object) -> None:
        """A thread may have no context yet, or another device's. Nothing else is worth a second try."""
        if status in (abi.CUDA_ERROR_INVALID_CONTEXT, abi.CUDA_ERROR_INVALID_HANDLE):
            with self._device.current() as driver:
                status = driver.launch(buffer, self._function, pointers, None)
        if status:
            checked_grid(name, grid)
            raise self._device.driver.error(status, f"launching {name}")


class HipGpu(_DeviceEngine):
    """For AMD's runtime, which takes a launch's configuration as arguments."""

    def __init__(self, device: Device, function: int, plan: LaunchPlan, cooperative: bool) -> None:
        super().__init__(device, plan)
        self._function = function
        self._entry = "hipModuleLaunchCooperativeKernel" if cooperative else "hipModuleLaunchKernel"
        self._extra = () if cooperative else (None,)

    def submit(self, blocks: Sequence[str], values: Sequence[str], arrays: Sequence[str]) -> Submission:
        line = "launch(name, checked_grid(name, grid), stream, pointers)"
        return self._submission([0] * _CONFIG_FIELDS, values, line, launch=self._launch)

    def _launch(self, name: str, grid: tuple[int, int, int], stream: int, pointers: object) -> None:
        block = self.plan.threads, 1, 1, self.plan.shared_bytes
        if grid[0] * self.plan.threads >= 1 << 32:
            raise LaunchError(f"{name}: HIP takes under 2**32 threads along an axis, not {grid[0]} x {block[0]}")
        with self._device.current() as driver:
            if status := driver.attempt(self._entry, self._function, *grid, *block, stream, pointers, *self._extra):
                raise driver.error(status, f"launching {name}")


def _unpackable(name: str, grid: Any, error: Exception) -> None:
    checked_grid(name, grid)
    raise ArgumentTypeError(f"{name}: an argument does not fit its declared type: {error}") from None
