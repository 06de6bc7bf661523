"""All that is said about one compiled kernel, as plain data. The JSON form is these records, field for field."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from headrace.ir import Location


@dataclass(frozen=True, order=True)
class Line:
    file: str
    number: int

    @classmethod
    def of(cls, location: Location | None) -> Line | None:
        return cls(location.file, location.line) if location else None

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.number}"


@dataclass(frozen=True)
class Note:
    """What a line became, a decision that was made for it, or an opportunity that was missed."""

    line: Line | None
    outcome: Literal["became", "done", "missed"]
    topic: str
    message: str
    hint: str | None = None

    @property
    def heading(self) -> str:
        return f"no {self.topic}" if self.outcome == "missed" else self.topic


@dataclass(frozen=True)
class Listing:
    """The source of the kernel, or of a function that it calls."""

    function: str
    start: Line
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Step:
    """Something that each iteration of a loop does, `stage` trips after the iteration's first step."""

    team: str
    stage: int
    kind: Literal["load", "wait", "dot", "arithmetic", "store"]
    label: str
    line: Line | None


@dataclass(frozen=True)
class Ring:
    """Buffers that are used in turn. An iteration holds a slot of each from stage `filled` to stage `freed`."""

    contents: tuple[str, ...]
    slots: int
    filled: int
    freed: int


@dataclass(frozen=True)
class Pipeline:
    """One loop's steps, team by team, in the order of a trip. Teams are drawn as far apart as their rings allow."""

    line: Line | None
    steps: tuple[Step, ...]
    rings: tuple[Ring, ...]

    @property
    def stages(self) -> int:
        return 1 + max(step.stage for step in self.steps)


@dataclass(frozen=True)
class Share:
    amount: int
    what: str
    line: Line | None


@dataclass(frozen=True)
class Resource:
    """`used` is None if only the assembler could say, and there is none. Shares that take turns add up to more."""

    name: str
    unit: str
    used: int | None
    limit: int
    shares: tuple[Share, ...]
    remark: str = ""

    @property
    def summary(self) -> str:
        return f"{'an unknown number' if self.used is None else f'{self.used:,}'} of {self.limit:,} {self.unit}"


@dataclass(frozen=True)
class Check:
    """A guard: "assumed" by this code, "failed" by a launch that then ran other code, or "refused" by this code."""

    condition: str
    state: Literal["assumed", "failed", "refused"]


@dataclass(frozen=True)
class Report:
    name: str
    target: str
    settings: dict[str, str]
    listings: tuple[Listing, ...]
    notes: tuple[Note, ...]
    pipelines: tuple[Pipeline, ...]
    resources: tuple[Resource, ...]
    warps: int
    resident_blocks: int
    limited_by: str
    spill_bytes: int | None
    guards: tuple[Check, ...]

    @property
    def is_variant(self) -> bool:
        return any(guard.state == "refused" for guard in self.guards)

    @property
    def title(self) -> str:
        return f"{self.name} for {self.target}" + ", after a guard failed" * self.is_variant

    @property
    def occupancy(self) -> str:
        blocks = counted(self.resident_blocks, "block")
        return f"{blocks} of {counted(self.warps, 'warp')} on a multiprocessor, limited by {self.limited_by}"

    def notes_at(self, line: Line | None) -> list[Note]:
        return [note for note in self.notes if note.line == line]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
