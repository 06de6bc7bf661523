"""Rough peaks of the GPU, which PyTorch's cost models ask for. Their clock rates are in kHz."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from typing import Any

from headrace.runtime import devices
from headrace.runtime.arguments.arrays import dtype_of
from headrace.runtime.devices import cuda_abi as abi


def nvsmi(attrs: Sequence[str]) -> list[int]:
    command = ["nvidia-smi", "-i", "0", f"--query-gpu={','.join(attrs)}", "--format=csv,noheader,nounits"]
    return [int(field) for field in subprocess.check_output(command, text=True).split(",")]


def get_dram_gbps(device: int | None = None) -> float:
    gpu = devices.device(device)
    transfers = 2e3 * gpu.attribute(abi.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)
    return transfers * gpu.attribute(abi.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8e9


def _tflops(products_per_cycle: float, clock_rate: float, device: int | None) -> float:
    return 2 * products_per_cycle * devices.device(device).multiprocessors * clock_rate * 1e-9


def get_max_tensorcore_tflops(dtype: Any, clock_rate: float, device: int | None = None) -> float:
    products_of_halves = {80: 1024, 90: 2048}.get(devices.device(device).arch, 512)
    return _tflops(products_of_halves * 16 / dtype_of(dtype).bits, clock_rate, device)


def get_max_simd_tflops(dtype: Any, clock_rate: float, device: int | None = None) -> float:
    products_of_singles = 64 if devices.device(device).arch == 80 else 128
    return _tflops(products_of_singles * 32 / max(dtype_of(dtype).bits, 16), clock_rate, device)
