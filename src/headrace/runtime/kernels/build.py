"""One compilation, from a jit function to a binary."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

from headrace import ir, store
from headrace.backends.binary import Binary
from headrace.ir.plan import Guard, LaunchPlan
from headrace.runtime.arguments.spelling import LOCAL, spell
from headrace.runtime.kernels import code, variants
from headrace.runtime.kernels.code import Code
from headrace.runtime.kernels.program import Program
from headrace.runtime.kernels.source import ASTSource
from headrace.runtime.options import LaunchOptions
from headrace.targets import Target

# Options, in the order in which they are given up. Persistence goes only if it is in rounds, which gain little.
_RETREATS = {"persistent": "rounds", "overlap_dots": "overlap of dots", "specialize": "warp specialisation"}


class Build:
    """Each step is taken when its result is first needed: the interpreter needs no code, for one.

    None is a cached_property, whose lock in Python 3.11 all instances share.
    """

    def __init__(
        self,
        src: ASTSource,
        target: Target,
        options: LaunchOptions,
        refused: frozenset[Guard] = frozenset(),
        program: Program | None = None,
    ) -> None:
        self.src, self.target, self.options, self.refused = src, target, options, refused
        self.program = program or Program(src, target, options)
        self.is_portable = LOCAL not in spell(src.arguments)
        self.hash = store.key(self.program.key, src.name, target, options, variants.identity(refused))
        self.retreat: tuple[ir.Remark, ...] = ()  # why `vetted` chose this over a more speculative build
        self.fork: LaunchPlan | None = None  # while there is no code: the guards that launches have failed
        self.seconds = 0.0  # that the compiler took; none if the code came from the disk cache
        self._code: Code | None = None
        self._binary: Binary | None = None
        self._vetted: Build | None = None

    def tile_ir(self) -> ir.Kernel:
        return self.program.tile_ir()

    @property
    def code(self) -> Code:
        return self._code or self._compile(None)

    def _compile(self, trial: variants.Trial | None) -> Code:
        def translate() -> Code:
            started = time.perf_counter()
            made = code.translate(self.tile_ir(), self.target, self.options, self.refused, trial)
            self.seconds = time.perf_counter() - started
            return made

        return self._keep(code.cached_code(self.hash, translate) if self.is_portable else translate())

    def _keep(self, made: Code) -> Code:
        self._code, self.program.text, self.fork = made, made.traced, None
        return made

    def has_code(self) -> bool:
        """Here or in the disk cache. If not, that may know its `fork`."""
        if self._code is None and self.fork is None and self.is_portable:
            if stored := code.stored_code(self.hash):
                self._keep(stored)
            else:
                self.fork = code.stored_fork(self.hash)
        return self._code is not None

    def compile_for(self, failing: Callable[[LaunchPlan], frozenset[Guard]]) -> None:
        """Make the code, or else add to the `fork`. `failing` gives the guards of a plan that the launch fails."""
        fork = self.fork or LaunchPlan(self.src.name, tuple(p.dtype.name for p in self.tile_ir().params), 0, 0)
        try:
            self._compile(
                variants.Trial(lambda guards, parts: failing(replace(fork, guards=tuple(guards), parts=parts)))
            )
        except variants.Refused as refusal:
            self.fork = replace(fork, guards=(*fork.guards, *sorted(refusal.failed, key=repr)), parts=refusal.parts)
            if self.is_portable:
                code.store_fork(self.hash, self.fork)

    @property
    def assembly(self) -> str:
        return self.code.texts[self.target.language]

    @property
    def binary(self) -> Binary:
        if self._binary is None:
            self._binary = code.cached_binary(self.assembly, self.target, self.options.enable_fp_fusion)
        return self._binary

    def refusing(self, failed: frozenset[Guard]) -> Build:
        """The same kernel, compiled without relying on these guards."""
        if failed & self.refused:
            raise ir.InvalidIR(f"the plan of {self.src.name} relies on guards that were refused: {failed}")
        return Build(self.src, self.target, self.options, variants.refused_after(self.refused, failed), self.program)

    def vetted(self, prepare: Callable[[Build], object] = bool) -> Build:
        """The build to load on a GPU: a plainer one, if speculative code has spilled or had its dots serialised.

        `prepare` is given each candidate first.
        """
        if self._vetted is None:
            prepare(self)
            trouble = self._trouble() if self.code.plan.speculative else ""
            best = self._least_troubled(trouble, prepare) if trouble else self
            self._vetted = best._vetted = best
        return self._vetted

    def _least_troubled(self, trouble: str, prepare: Callable[[Build], object]) -> Build:
        tried = [self]
        for switch, topic in _RETREATS.items():
            applies = self.code.plan.longest_round if switch == "persistent" else getattr(self.options, switch)
            if applies and tried[-1]._trouble():
                plainer = Build(self.src, self.target, self.options.without(switch), self.refused, self.program)
                plainer.retreat = (ir.Remark("missed", topic, f"with it, {trouble}"),)
                prepare(plainer)
                tried.append(plainer)
        return min(tried, key=lambda build: (bool(build._trouble()), build.binary.spill_bytes))

    def _trouble(self) -> str:
        """What the assembler has had to do that will cost much time, if anything."""
        if any("serialized" in note for note in self.binary.notes):
            return "the assembler makes each dot wait for the last"
        spilled = self.binary.spill_bytes
        return f"{spilled} bytes of registers spill" if spilled > self.target.tuning.harmless_spill_bytes else ""
