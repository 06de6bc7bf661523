"""One specialisation of a jit function, for one chip."""

from __future__ import annotations

import dataclasses
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from headrace import frontend, ir
from headrace.backends.amd.assembler import assembly
from headrace.backends.binary import AssemblerError, Binary
from headrace.frontend import Aggregate, Argument, Constexpr, Descriptor, Scalar
from headrace.ir.plan import Guard, LaunchPlan
from headrace.runtime import code, cuda, host, knobs, launcher, placement, store
from headrace.runtime.arguments import CONSTANT, DIVISOR, LOCAL, Binding, Declared, Parameter, spell
from headrace.runtime.dispatch import Dispatcher
from headrace.runtime.errors import ArgumentTypeError, LaunchError, users_frames_only
from headrace.runtime.launcher import Engine, Launcher
from headrace.runtime.options import LaunchOptions
from headrace.runtime.placement import Placement
from headrace.runtime.source import ASTSource
from headrace.targets import Target, target_named

if TYPE_CHECKING:
    from headrace.explain import Explanation, Report

_RETREATS = {"overlap_dots": "overlap of dots", "specialize": "warp specialisation"}  # options, in the order given up
_HARMLESS_SPILL_BYTES = 64


@dataclass(frozen=True)
class GPUTarget:
    backend: str
    arch: int | str
    warp_size: int = 32

    @classmethod
    def of(cls, target: Target) -> GPUTarget:
        return cls(target.vendor, target.arch if target.vendor == "cuda" else target.name, target.lanes)


def target_for(target: GPUTarget | Target | str | None) -> Target:
    if isinstance(target, Target):
        return target
    if isinstance(target, str):
        return target_named(target)
    if target is None:
        return placement.by_default().target
    if not isinstance(target, GPUTarget):
        raise ArgumentTypeError(f"a target is a GPUTarget or a name such as 'sm_90', not {target!r}")
    if target.backend == "cpu":
        return placement.on_host().target
    return target_named(f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch))


KernelMetadata = namedtuple(  # type: ignore[misc]
    "KernelMetadata",
    ["name", "hash", "target", "shared", "threads", "cluster_dims", "global_scratch_size"]
    + [field.name for field in dataclasses.fields(LaunchOptions)],
)


class LazyDict:
    """What a launch hook is told. The kernel's own `launch_metadata` function is called only if the hook asks."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        self.extras: list[tuple[Callable[..., Mapping[str, Any]], Sequence[Any]]] = []

    def add(self, function: Callable[..., Mapping[str, Any]], args: Sequence[Any]) -> None:
        self.extras.append((function, args))

    def get(self) -> dict[str, Any]:
        while self.extras:
            function, args = self.extras.pop(0)
            self.data = {**self.data, **function(*args)}
        return self.data


class _Forms(Mapping[str, Any]):
    """A kernel at each step of its way. "ttir" and "ttgir" also work, and give Headrace's IRs of those steps."""

    def __init__(self, kernel: CompiledKernel) -> None:
        self._kernel = kernel
        self._assembled = ["cubin"] if kernel.target.language == "ptx" else ["amdgcn", "hsaco"]

    def __getitem__(self, name: str) -> Any:
        if name == "amdgcn" and name in self._assembled:
            return assembly(self["llir"], self._kernel.target)
        if name in self._assembled:
            return self._kernel.binary.cubin
        return self._kernel.code.texts[{"ttir": "tile", "ttgir": "scheduled"}.get(name, name)]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._kernel.code.texts, *self._assembled])

    def __len__(self) -> int:
        return len(self._kernel.code.texts) + len(self._assembled)


class _Unshared(dict[Any, Any]):
    """A table of things that belong to this process. Inductor pickles kernels, and this comes back empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unshared, ()


made: list[CompiledKernel] | None = None
"""While `headrace explain` runs a program, every kernel that it makes."""


class CompiledKernel:
    """Each step is taken when its result is first needed: the interpreter needs no code, and the simulator no cubin."""

    def __init__(
        self,
        src: ASTSource,
        target: Target,
        options: LaunchOptions,
        refused: frozenset[Guard] = frozenset(),
        built: tuple[str, ir.Kernel] | None = None,
    ) -> None:
        """`built` is the function's key and tile IR, if those are not to be taken from the function as it is now."""
        self.src, self.target, self.options, self.refused, self._built = src, target, options, refused, built
        self._function_key, arguments = built[0] if built else src.fn.current_key(), spell(src.arguments)
        self.is_portable = LOCAL not in arguments
        self.hash = store.key(
            store.fingerprint(), self._function_key, src.name, arguments, target, options, sorted(map(repr, refused))
        )
        self.function: int | None = None
        self._functions: dict[cuda.Device, int] = _Unshared()
        self._launchers: dict[object, Launcher] = _Unshared()
        self._variants: dict[frozenset[Guard], CompiledKernel] = _Unshared()
        self._is_vetted = False
        self._plainer: CompiledKernel | None = None
        self._retreat: tuple[ir.Remark, ...] = ()
        self.is_twin = False
        if made is not None:
            made.append(self)

    def __repr__(self) -> str:
        return f"<CompiledKernel {self.src.name} for {self.target.name}>"

    # The steps.

    def build(self) -> ir.Kernel:
        """The kernel as tile IR."""
        if self._built:
            return self._built[1].clone()
        options = self.options
        with code.compiling:
            kernel = frontend.build(
                self.src.fn,
                self.src.arguments,
                debug=options.debug,
                sanitize_overflow=options.sanitize_overflow,
                fp32_default=options.default_dot_input_precision,
                num_warps=options.num_warps,
                target=GPUTarget.of(self.target),
            )
        kernel.name = self.src.name
        return kernel

    @property
    def code(self) -> code.Code:
        if "_code" not in vars(self):  # not a cached_property, whose lock in Python 3.11 all instances share
            self._code = code.cached_code(self.hash, self._translate) if self.is_portable else self._translate()
        return self._code

    def _translate(self) -> Any:
        return code.translate(self.build(), self.target, self.options, self.refused)

    @property
    def binary(self) -> Binary:
        if "_binary" not in vars(self):
            self._binary = code.cached_binary(
                self.code.texts[self.target.language], self.target, self.options.enable_fp_fusion
            )
        return self._binary

    def finished(self) -> CompiledKernel:
        """Take every step now, and keep the tile IR: then variants can be made where the Python function is gone."""
        self._built = self._function_key, self.build()
        return self.vetted()

    def variant(self, failed: frozenset[Guard]) -> CompiledKernel:
        """The same kernel, compiled without relying on these guards."""
        if failed & self.refused:
            raise ir.InvalidIR(f"the plan of {self.src.name} relies on guards that were refused: {failed}")
        if failed not in self._variants:
            self._variants[failed] = self._twin(self.options, self.refused | failed)
        return self._variants[failed]

    def _twin(self, options: LaunchOptions, refused: frozenset[Guard]) -> CompiledKernel:
        twin = CompiledKernel(self.src, self.target, options, refused, self._built)
        twin.is_twin = True
        return twin

    def vetted(self, prepare: Callable[[CompiledKernel], object] = bool) -> CompiledKernel:
        """The kernel to load on a GPU: a plainer one, if the compiler's ambition has not survived the assembler.

        `prepare` is given each candidate first.
        """
        if not self._is_vetted:
            prepare(self)
            tried = {"": self}
            if self.plan.ambitious and _trouble(self.binary):
                for switch in (switch for switch in _RETREATS if getattr(self.options, switch)):
                    tried[switch] = self._twin(self.options.without(switch), self.refused)
                    prepare(tried[switch])
                    if not _trouble(tried[switch].binary):
                        break
            switch = min(tried, key=lambda s: (bool(_trouble(tried[s].binary)), tried[s].binary.spill_bytes))
            best = tried[switch]
            if switch:
                self._plainer = best
                best._retreat = (ir.Remark("missed", _RETREATS[switch], f"with it, {_trouble(self.binary)}"),)
            self._is_vetted = best._is_vetted = True
        return self._plainer or self

    # What it says of itself.

    @property
    def plan(self) -> LaunchPlan:
        return self.code.plan

    @property
    def remarks(self) -> tuple[ir.Remark, ...]:
        return self.code.remarks + self._retreat

    def explain(self) -> Explanation:
        """What the compiler made of each line, and why. Print it, show it in a notebook, or take `.html()`."""
        from headrace.explain import Explanation

        return Explanation(self._reports())

    def _reports(self) -> list[Report]:
        """One for the code that a GPU would load, and one for each variant that launches have needed."""
        from headrace.explain import study

        try:
            shown, binary = self.vetted(), self.vetted().binary
        except AssemblerError:
            shown, binary = self, None
        variants = self._variants | shown._variants
        constants = {name: given.value for name, given in self.src.arguments.items() if isinstance(given, Constexpr)}
        how = self.target, code.compiler_options(shown.options), self.refused
        with code.compiling:
            report = study(self.build(), *how, constants, binary, frozenset().union(*variants), shown._retreat)
        return [report, *(each for variant in variants.values() for each in variant._reports())]

    @property
    def asm(self) -> Mapping[str, Any]:
        return _Forms(self)

    @property
    def name(self) -> str:
        return self.plan.entry

    @property
    def kernel(self) -> bytes:
        return self.binary.cubin

    @property
    def n_regs(self) -> int:
        return self.binary.registers

    @property
    def n_spills(self) -> int:
        return self.binary.spill_bytes // 4

    @cached_property
    def metadata(self) -> Any:
        plan = self.plan
        facts = self.name, self.hash, GPUTarget.of(self.target), plan.shared_bytes, plan.threads, (plan.cluster, 1, 1)
        return KernelMetadata._make([*facts, plan.scratch_bytes, *vars(self.options).values()])

    @cached_property
    def packed_metadata(self) -> tuple[int, int, int]:
        return self.options.num_warps, self.options.num_ctas, self.plan.shared_bytes

    # Launching.

    def launcher(self, where: Placement, idle: tuple[int, ...] = ()) -> Launcher:
        if where.device and self.vetted() is not self:
            return self.vetted().launcher(where, idle)
        key = where.device, where.interpreted, idle, cuda.stream_finder()
        if key not in self._launchers:
            self._launchers[key] = launcher.generate(
                self.src.name,
                self._engine(where),
                idle,
                lambda failed: self.variant(failed).launcher(where, idle),
                self,
            )
        return self._launchers[key]

    def _engine(self, where: Placement) -> Engine:
        if where.interpreted:
            return host.Interpreter(self.build())
        if where.device is None:
            return host.Simulator(self.plan, self.code.names, self.code.texts[self.target.language])
        cooperative, dependent = self.options.launch_cooperative_grid, self.options.launch_pdl
        if self.target.vendor == "hip":
            return launcher.HipGpu(where.device, self._load(where.device), self.plan, cooperative)
        return launcher.Gpu(where.device, self._load(where.device), self.plan, cooperative, dependent)

    def _load(self, device: cuda.Device) -> int:
        if device not in self._functions:
            plan = self.plan
            if hook := knobs.runtime.kernel_load_start_hook:
                hook(None, None, self.name, {}, self.hash)
            self._functions[device] = device.load(self.binary.cubin, plan.entry, plan.threads, plan.shared_bytes)
            self.function = self._functions[device]
            if hook := knobs.runtime.kernel_load_end_hook:
                hook(None, self.function, self.name, {}, self.hash)
        return self._functions[device]

    def _init_handles(self) -> None:
        """Load the kernel on the current GPU, if there is one."""
        if cuda.is_available():
            self._load(cuda.device())

    def launch_metadata(self, grid: Any, stream: int | None, *args: Any) -> LazyDict:
        told = LazyDict({"name": self.src.name, "function": self.function, "stream": stream})
        if describe := getattr(self.src.fn, "launch_metadata", None):
            told.add(describe, (grid, self.metadata, dict(zip(self.src.fn.arg_names, args, strict=False))))
        return told

    def with_hooks(self, launch: Launcher, where: Placement, args: Sequence[Any]) -> tuple[Launcher, bool]:
        """A dispatcher's answer for these arguments. It is never reused while there are hooks."""
        before, after = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
        if not (before or after):
            return launch, where.settled

        def hooked(grid: Any, stream: int | None, *slots: Any) -> Any:
            if stream is None and where.device:
                stream = cuda.stream_finder()(where.device.index)
            told = self.launch_metadata(grid, stream, *args)
            if before:
                before(told)
            launched = launch(grid, stream, *slots)
            if after:
                after(told)
            return launched

        return hooked, False

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        """Launch with the arguments of the jit function. They must be such as this kernel was compiled for."""
        return partial(self._call, grid)

    def _call(self, grid: Any, *args: Any, stream: int | None = None) -> Any:
        return self._launch(stream, grid, *args)

    @property
    def run(self) -> Callable[..., None]:
        """Triton's lowest entry. Of the five handles and hooks between the stream and the arguments, none is needed."""
        launch = self._launch

        def run(x: int, y: int, z: int, stream: int, _1: Any, _2: Any, _3: Any, _4: Any, _5: Any, *args: Any) -> None:
            launch(stream, (x, y, z), *args)

        return run

    @cached_property
    def _parameters(self) -> list[Parameter]:
        """Constants at the end may be left out."""
        parameters: list[Parameter] = []
        trailing = True
        for name, argument in reversed(self.src.arguments.items()):
            parameter = Parameter(name, _declaration(argument))
            if trailing := trailing and isinstance(argument, Constexpr):
                parameter = dataclasses.replace(parameter, default=argument.value)
            parameters.insert(0, parameter)
        return parameters

    @property
    def _launch(self) -> Launcher:
        if "any" not in self._launchers:
            self._launchers["any"] = Dispatcher(self.src.name, self._parameters, self._resolve).launch_on
        return self._launchers["any"]

    def _resolve(self, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Launcher, bool]:
        binding = Binding(self.src.name, self._parameters, args)
        for name, expected in self.src.arguments.items():
            if not _satisfies(binding.arguments[name], expected):
                found = binding.arguments[name]
                raise LaunchError(f"{self.src.name}: argument {name} is {found}, but was compiled as {expected}")
        where = placement.place(self.src.name, binding)
        return self.with_hooks(self.launcher(where), where, args)


def _trouble(binary: Binary) -> str:
    """What the assembler has had to do that will cost much time, if anything."""
    if any("serialized" in note for note in binary.notes):
        return "the assembler makes each dot wait for the last"
    return f"{binary.spill_bytes} bytes of registers spill" if binary.spill_bytes > _HARMLESS_SPILL_BYTES else ""


def _declaration(argument: Argument) -> Declared:
    if isinstance(argument, Aggregate):
        return tuple(map(_declaration, argument.items))
    return CONSTANT if isinstance(argument, Constexpr) else argument.dtype


def _satisfies(found: Argument, expected: Argument) -> bool:
    match found, expected:
        case Aggregate(items), Aggregate(wanted):
            return len(items) == len(wanted) and all(map(_satisfies, items, wanted))
        case Scalar(dtype, divisor), Scalar(wanted_dtype, promised):
            return dtype is wanted_dtype and (promised % DIVISOR != 0 or divisor == DIVISOR)
        case Constexpr(value), Constexpr(compiled):  # callers often pass a placeholder for what is compiled in
            return not (type(value) is type(compiled) is int) or value == compiled
        case Descriptor(), Descriptor():
            return found == expected
    return False


def compile(
    src: ASTSource, target: GPUTarget | Target | str | None = None, options: Mapping[str, Any] | None = None
) -> CompiledKernel:
    """Compile ahead of a launch. No GPU is needed; without a target, it is the one that a launch would use."""
    if not isinstance(src, ASTSource):
        raise ArgumentTypeError(f"compile needs an ASTSource, not a {type(src).__name__}")
    given = {"debug": getattr(src.fn, "debug", None), **(options or {})}
    # Inductor says so in a kernel's decorator when C++ of its own will launch the binary, knowing nothing of our plan.
    is_exported = any("'store_cubin': True" in line for line in src.fn.raw_src)
    chip = target_for(target)
    chosen = LaunchOptions.parse(given | {"guards": False} if is_exported else given, strict=False, target=chip)
    with users_frames_only:
        kernel = CompiledKernel(src, chip, chosen).finished()
    plan = kernel.plan
    if is_exported and (plan.tensor_maps or plan.scratch_bytes or plan.threads != 32 * chosen.num_warps):
        raise LaunchError(f"{src.name} needs Headrace's launcher, so it cannot go into Inductor's C++ wrapper")
    return kernel
