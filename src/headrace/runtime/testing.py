"""Timing kernels and comparing their results: `triton.testing`."""

from __future__ import annotations

import csv
import html
import math
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.runtime import cuda
from headrace.runtime.arrays import dtype_of
from headrace.runtime.buffers import DeviceArray

timing = threading.RLock()
"""Held while something is timed."""

FLUSH_BYTES = 256 << 20  # more than any L2 cache
_MOST_REPEATS = 2000
_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "all": list,
}


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The milliseconds that `fn` takes with a cold L2 cache, or by the wall clock if there is no GPU.

    It runs for about `warmup` milliseconds and is then timed for about `rep`.
    """
    summarize, tensors = _summarizer(quantiles, return_mode), list(grad_to_none or ())
    fn()
    with timing:
        device = cuda.device() if cuda.is_available() else None
        flush = _flush_buffer() if device else None

        def prepare() -> None:
            for tensor in tensors:
                tensor.grad = None
            if flush is not None:
                flush.zero_()

        measure = device.milliseconds if device else _wall_milliseconds
        if device:
            prepare()  # the first call loads a kernel
            device.synchronize()
        trials, started = 5 if device else 1, time.perf_counter()
        measure(fn, prepare, trials)
        each = (time.perf_counter() - started) * 1e3 / trials
        discarded, kept = (min(int(budget / each), _MOST_REPEATS) for budget in (warmup, rep))
        return summarize(measure(fn, prepare, discarded + max(kept, 1))[discarded:])


def _flush_buffer() -> Any:
    """From PyTorch if that is in use, since its allocator may be holding all the memory that is free."""
    if torch := cuda.torch_on_gpu():
        return torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    return DeviceArray((FLUSH_BYTES,), "uint8")


def do_bench_cudagraph(
    fn: Callable[[], object],
    rep: float = 20,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Like `do_bench`, but replayed from one of PyTorch's graphs: no cost on the host counts, and L2 stays warm."""
    if not cuda.is_available():
        return do_bench(fn, 0, rep, grad_to_none, quantiles, return_mode)
    import torch

    summarize, tensors, device = _summarizer(quantiles, return_mode), list(grad_to_none or ()), cuda.device()
    device.synchronize()
    with timing, torch.cuda.stream(torch.cuda.Stream()):
        fn()
        each = statistics.median(device.milliseconds(fn, bool, 5))
        calls, graph = min(max(int(rep / max(each, 1e-3)), 1), _MOST_REPEATS), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                for tensor in tensors:
                    tensor.grad = None
                fn()
        return summarize([total / calls for total in device.milliseconds(graph.replay, bool, 10)])


def _wall_milliseconds(run: Callable[[], object], prepare: Callable[[], object], repeats: int) -> list[float]:
    times = []
    for _ in range(repeats):
        prepare()
        started = time.perf_counter()
        run()
        times.append((time.perf_counter() - started) * 1e3)
    return times


def _summarizer(quantiles: Sequence[float] | None, mode: str) -> Callable[[list[float]], Any]:
    if mode not in _SUMMARIES:
        raise ValueError(f"return_mode must be one of {', '.join(_SUMMARIES)}, not {mode!r}")
    if quantiles is None:
        return _SUMMARIES[mode]

    def at_quantiles(times: list[float]) -> Any:
        import numpy as np

        found = np.quantile(times, quantiles).tolist()
        return found[0] if len(found) == 1 else found

    return at_quantiles


def assert_close(x: Any, y: Any, atol: Any = None, rtol: Any = None, err_msg: str = "") -> None:
    """Compare two arrays or numbers. A tolerance may be a function of the dtype; NaN equals NaN."""
    import numpy as np

    def plain(value: Any) -> Any:
        return np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value, np.float64)

    atol, rtol = (bound(x.dtype) if callable(bound) else bound for bound in (atol, rtol))
    np.testing.assert_allclose(plain(x), plain(y), rtol or 0, 1e-2 if atol is None else atol, err_msg=err_msg)


@dataclass
class Benchmark:
    """A plot: a point for each of `x_vals` on a line for each of `line_vals`, with `args` the same for all."""

    x_names: Sequence[str]
    x_vals: Sequence[Any]
    line_arg: str
    line_vals: Sequence[Any]
    line_names: Sequence[str]
    plot_name: str
    args: dict[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    styles: Sequence[tuple[str, str]] | None = None


class Mark:
    """A function that measures one point, with the benchmarks to call it for."""

    def __init__(self, fn: Callable[..., Any], benchmarks: Benchmark | Sequence[Benchmark]) -> None:
        self.fn, self.benchmarks = fn, benchmarks

    def run(
        self,
        show_plots: bool = False,
        print_data: bool = False,
        save_path: str = "",
        return_df: bool = False,
        diff_col: bool = False,
        save_precision: int = 6,
        **kwargs: Any,
    ) -> Any:
        """Plots need Matplotlib, and `return_df` needs pandas. The printed and the saved table need neither."""
        benchmarks = [self.benchmarks] if isinstance(self.benchmarks, Benchmark) else self.benchmarks
        folder, tables = Path(save_path), []
        if save_path:
            folder.mkdir(parents=True, exist_ok=True)
        for benchmark in benchmarks:
            xs, points = self._measure(benchmark, kwargs)
            unit = f" ({benchmark.ylabel})" if benchmark.ylabel else ""
            columns = [*benchmark.x_names, *(name + unit for name in benchmark.line_names)]
            rows = [[*x, *(point[0] for point in row)] for x, row in zip(xs, points, strict=True)]
            if diff_col and len(benchmark.line_vals) == 2:
                columns, rows = [*columns, "Diff"], [[*row, row[-1] - row[-2]] for row in rows]
            tables.append((rows, columns))
            cells = [
                columns,
                *([f"{v:.{save_precision}f}" if isinstance(v, float) else str(v) for v in r] for r in rows),
            ]
            if print_data:
                widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
                print(f"{benchmark.plot_name}:", *("  ".join(map(str.rjust, row, widths)) for row in cells), sep="\n")
            if save_path:
                with (folder / f"{benchmark.plot_name}.csv").open("w", newline="") as file:
                    csv.writer(file).writerows(cells)
            if show_plots or save_path:
                _plot(benchmark, xs, points, folder if save_path else None, show_plots)
        if save_path:
            images = "".join(f'<img src="{html.escape(benchmark.plot_name)}.png">\n' for benchmark in benchmarks)
            (folder / "results.html").write_text(f"<html><body>\n{images}</body></html>\n")
        if not return_df:
            return None
        import pandas

        frames = [pandas.DataFrame(rows, columns=columns) for rows, columns in tables]
        return frames[0] if isinstance(self.benchmarks, Benchmark) else frames

    def _measure(self, benchmark: Benchmark, extra: dict[str, Any]) -> tuple[list[Any], list[list[Any]]]:
        """The values of `x_names` in each row, and for each line in that row its figure, lowest and highest."""
        xs = [x if isinstance(x, tuple | list) else [x] * len(benchmark.x_names) for x in benchmark.x_vals]
        points = []
        for x in xs:
            given = dict(zip(benchmark.x_names, x, strict=True)) | benchmark.args | extra
            found = [self.fn(**given, **{benchmark.line_arg: line}) for line in benchmark.line_vals]
            points.append(
                [point if isinstance(point, tuple | list) else (point, math.nan, math.nan) for point in found]
            )
        return xs, points


def _plot(benchmark: Benchmark, xs: list[Any], points: list[list[Any]], folder: Path | None, show: bool) -> None:
    try:
        from matplotlib import pyplot
    except ImportError:
        print(f"{benchmark.plot_name} is not plotted: run `pip install matplotlib`")
        return
    figure, axes = pyplot.subplots()
    across = [x[0] for x in xs]
    for i, name in enumerate(benchmark.line_names):
        middle, low, high = zip(*(row[i] for row in points), strict=True)
        color, style = benchmark.styles[i] if benchmark.styles else (None, None)
        (line,) = axes.plot(across, middle, label=name, color=color, linestyle=style)
        axes.fill_between(across, low, high, alpha=0.15, color=line.get_color())
    axes.set(xlabel=benchmark.xlabel or benchmark.x_names[0], ylabel=benchmark.ylabel)
    axes.set(xscale="log" if benchmark.x_log else "linear", yscale="log" if benchmark.y_log else "linear")
    axes.legend()
    if folder:
        figure.savefig(folder / f"{benchmark.plot_name}.png")
    if show:
        pyplot.show()
    pyplot.close(figure)


def perf_report(benchmarks: Benchmark | Sequence[Benchmark]) -> Callable[[Callable[..., Any]], Mark]:
    return lambda fn: Mark(fn, benchmarks)


# Rough peaks of the GPU, which PyTorch's cost models ask for. Their clock rates are in kHz.


def nvsmi(attrs: Sequence[str]) -> list[int]:
    command = ["nvidia-smi", "-i", "0", f"--query-gpu={','.join(attrs)}", "--format=csv,noheader,nounits"]
    return [int(field) for field in subprocess.check_output(command, text=True).split(",")]


def get_dram_gbps(device: int | None = None) -> float:
    gpu = cuda.device(device)
    transfers = 2e3 * gpu.attribute(cuda.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)
    return transfers * gpu.attribute(cuda.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8e9


def _tflops(products_per_cycle: float, clock_rate: float, device: int | None) -> float:
    return 2 * products_per_cycle * cuda.device(device).multiprocessors * clock_rate * 1e-9


def get_max_tensorcore_tflops(dtype: Any, clock_rate: float, device: int | None = None) -> float:
    products_of_halves = {80: 1024, 90: 2048}.get(cuda.device(device).arch, 512)
    return _tflops(products_of_halves * 16 / dtype_of(dtype).bits, clock_rate, device)


def get_max_simd_tflops(dtype: Any, clock_rate: float, device: int | None = None) -> float:
    products_of_singles = 64 if cuda.device(device).arch == 80 else 128
    return _tflops(products_of_singles * 32 / max(dtype_of(dtype).bits, 16), clock_rate, device)
