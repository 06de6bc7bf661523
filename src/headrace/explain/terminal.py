"""The short form: only the lines about which there is something to say."""

from __future__ import annotations

import dataclasses
import linecache
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from headrace.explain.report import Line, Pipeline, Report, counted

_STYLES = {"became": "cyan", "done": "green", "missed": "yellow"}
_SHARES_SHOWN = 4


def render(report: Report, before: Report | None = None) -> RenderableType:
    """A variant that follows its original shows only where it differs."""
    if before and report.is_variant and (before.name, before.settings) == (report.name, report.settings):
        changed = {note.line for note in set(report.notes) ^ set(before.notes)}
        report = dataclasses.replace(
            report,
            settings={},
            notes=tuple(note for note in report.notes if note.line in changed),
            pipelines=tuple(each for each in report.pipelines if each not in before.pipelines),
            resources=tuple(each for each in report.resources if each not in before.resources),
        )
    return Group(*_parts(report))


def _text(*pieces: str | tuple[str, str], indent: int = 0) -> RenderableType:
    """Users' text stays text: it is never markup, and never an escape sequence."""
    text = Text()
    for words, style in ((piece, "") if isinstance(piece, str) else piece for piece in pieces):
        text.append("".join(each if each.isprintable() else " " for each in words), style)
    return Padding(text, (0, 0, 0, indent), expand=False)


def _parts(report: Report) -> Iterator[RenderableType]:
    yield _text((report.title, "bold"))
    yield _text((", ".join(f"{name}={value}" for name, value in report.settings.items()) or "(what differs)", "dim"))
    yield ""
    for line in sorted({note.line for note in report.notes}, key=lambda line: line or Line("", 0)):
        if line:
            yield _text((f"{line}  ", "dim"), linecache.getline(line.file, line.number).strip())
        for note in report.notes_at(line):
            hint = f" ({note.hint})" if note.hint else ""
            yield _text((f"{note.heading}: ", _STYLES[note.outcome]), note.message, (hint, "italic"), indent=4)
    for pipeline in report.pipelines:
        yield ""
        yield _text((f"The loop at {pipeline.line}", "bold"), ": which iteration each step works on, trip by trip")
        yield Padding(_timetable(pipeline), (0, 0, 0, 4), expand=False)
    yield ""
    for resource in report.resources:
        yield _text((f"{resource.name}: ", "bold"), resource.summary)
        for share in resource.shares[:_SHARES_SHOWN]:
            yield _text(f"{share.amount:>8,}  {share.what}", (f"  {share.line or ''}", "dim"), indent=2)
        if rest := resource.shares[_SHARES_SHOWN:]:
            yield _text(f"{sum(share.amount for share in rest):>8,}  in {len(rest)} more", indent=2)
    yield _text(("occupancy: ", "bold"), report.occupancy)
    if assumed := sum(guard.state != "refused" for guard in report.guards):
        yield _text(("guards: ", "bold"), f"each launch checks {counted(assumed, 'condition')}")
    for guard in report.guards:
        if guard.state != "assumed":
            verdict = "a launch failed" if guard.state == "failed" else "compiled without"
            yield _text((f"{verdict}: ", "yellow"), guard.condition, indent=4)


def _timetable(pipeline: Pipeline) -> Table:
    table, team = Table.grid(padding=(0, 2)), ""
    for step in pipeline.steps:
        if step.kind != "wait":
            trips = " ".join(
                f"{trip - step.stage if trip >= step.stage else '.'}" for trip in range(pipeline.stages + 2)
            )
            where = Text(f"line {step.line.number}" if step.line else "", "dim")
            table.add_row(Text(step.team * (step.team != team), "dim"), Text(step.label), where, Text(trips, "cyan"))
            team = step.team
    return table
