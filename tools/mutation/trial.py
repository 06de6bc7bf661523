"""Standing between the runtime and the compiler and simulator, to repeat each launch with each living mutant."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from headrace import compiler, simulate
from headrace.ir.plan import LaunchPlan
from headrace.simulate import Allocation, Checks, load
from headrace.simulate.engine.queues import GroupQueue
from headrace.simulate.ptx.decoder import Decoder

from .launches import Launch, contents, fill, in_one_block, with_overlaps, with_programs_to_steal, with_shorter_loops
from .mutants import Mutant, ring_mutants, textual_mutants

_CHECKS = Checks(step_limit=1_000_000)
_THOROUGH = replace(_CHECKS, global_warp_races=True)


@dataclass
class Subject:
    """A compiled kernel that has been launched."""

    case: str
    ptx: str
    plan: LaunchPlan
    mutants: list[Mutant]
    launches: int = 0

    @property
    def living(self) -> list[Mutant]:
        return [mutant for mutant in self.mutants if mutant.outcome in ("idle", "survived")]


class Trial:
    def __init__(self, keep: Callable[[Mutant], bool]) -> None:
        self.case, self._keep = "", keep
        self.subjects: dict[str, Subject] = {}  # by their text
        self._compiled: dict[str, Callable[[], compiler.Compilation]] = {}
        self._compile = compiler.compile_kernel

    @contextmanager
    def in_place(self) -> Iterator[None]:
        def compile_kernel(*arguments: Any, **keywords: Any) -> compiler.Compilation:
            compile_again = partial(self._compile, *arguments[:4], **keywords)
            compilation = compile_again()
            self._compiled[compilation.texts["ptx"]] = compile_again
            return compilation

        def stand_in(ptx: str) -> SimpleNamespace:
            return SimpleNamespace(launch=lambda *launch, **options: _try_all(self._subject(ptx), *launch, **options))

        with patch.object(compiler, "compile_kernel", compile_kernel), patch.object(simulate, "load", stand_in):
            yield

    def _subject(self, ptx: str) -> Subject:
        """Made at the first launch. Code whose guards fail is compiled, but never launched."""
        if ptx not in self.subjects:
            compile_again = self._compiled[ptx]
            mutants = [*textual_mutants(ptx), *ring_mutants(compile_again)]
            self.subjects[ptx] = Subject(self.case, ptx, compile_again().plan, list(filter(self._keep, mutants)))
        return self.subjects[ptx]


def _try_all(subject: Subject, grid: tuple, params: list[bytes], memory: list[Allocation], **options: Any) -> None:
    """Leaves in memory what the original makes of the launch. A harder one counts only if the original passes it."""
    launch = Launch(tuple(grid), params, memory, options, contents(memory))
    if not subject.living:
        launch.run(load(subject.ptx), _CHECKS)
        return
    final = _try(subject, launch, subject.living, _THOROUGH)
    longer = [*in_one_block(launch, subject.plan), *with_programs_to_steal(launch, subject.ptx)]
    shorter = [] if subject.launches else with_shorter_loops([launch, *longer][-1], subject.plan)
    levels = [_THOROUGH, _CHECKS] if longer else [_THOROUGH]  # programs that were made up may all store to one place
    harder = [(other, "", level) for other in (*longer, *shorter) for level in levels]
    harder += [(other, "delete bar", _THOROUGH) for other in with_overlaps(launch, subject.plan, final)]
    subject.launches += 1
    for other, kind, strictest in harder:
        if mutants := [mutant for mutant in subject.living if mutant.kind.startswith(kind)]:
            try:
                _try(subject, other, mutants, strictest)
            except (simulate.PtxSyntaxError, simulate.LaunchError):
                raise
            except simulate.SimulationError:
                continue
    fill(memory, final)


def _try(subject: Subject, launch: Launch, mutants: list[Mutant], strictest: Checks) -> list[bytes]:
    with _busy_lines() as busy:
        right = launch.run(load(subject.ptx), strictest)
    for mutant in (mutant for mutant in mutants if mutant.line in busy):
        program, mutant.program = mutant.program or load(mutant.ptx), None
        try:
            same = launch.run(program, strictest if "delete bar" in mutant.kind else _CHECKS) == right
            mutant.outcome, mutant.program = ("survived", program) if same else ("wrong", None)
        except (simulate.PtxSyntaxError, simulate.LaunchError):
            raise
        except simulate.SimulationError:
            mutant.outcome = "reported"
    return right


@contextmanager
def _busy_lines() -> Iterator[set[int]]:
    """Collects the lines that run, less those of the counted waits that complete nothing."""
    lines, running = {0}, [0]
    emit, wait = Decoder.emit, GroupQueue.wait

    def emit_watched(decoder: Decoder, run: Callable, statement: Any, usage: Any) -> object:
        counted = statement.mnemonic.partition(".wait_")[2].startswith(("group", "all"))

        def watched(*arguments: object) -> object:
            running[0] = statement.line
            if not counted:
                lines.add(statement.line)
            return run(*arguments)

        return emit(decoder, watched, statement, usage)

    def wait_watched(queue: GroupQueue, *arguments: Any) -> None:
        before = [operation.lanes for operation in queue.pending]
        wait(queue, *arguments)
        if before != [operation.lanes for operation in queue.pending]:
            lines.add(running[0])

    with patch.object(Decoder, "emit", emit_watched), patch.object(GroupQueue, "wait", wait_watched):
        yield lines
