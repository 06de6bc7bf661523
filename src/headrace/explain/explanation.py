"""Reports, in each of their forms."""

from __future__ import annotations

import dataclasses
import io
import json
from collections.abc import Iterable, Iterator

from rich.console import Console, RenderableType

from headrace.explain import page, picture, terminal
from headrace.explain.report import Report


class Explanation:
    """Prints as the short form, and draws itself in a notebook as the long one."""

    def __init__(self, reports: Iterable[Report]) -> None:
        self.reports = list(reports)

    def html(self) -> str:
        """A self-contained page."""
        return page.document(self.reports)

    def json(self) -> str:
        return json.dumps({"kernels": [dataclasses.asdict(report) for report in self.reports]}, indent=1)

    def pictures(self) -> list[str]:
        """Each pipeline as an SVG document."""
        return [picture.draw(pipeline) for report in self.reports for pipeline in report.pipelines]

    def _repr_html_(self) -> str:
        return page.fragment(self.reports)

    def __rich_console__(self, console: Console, options: object) -> Iterator[RenderableType]:
        for before, report in zip([None, *self.reports], self.reports, strict=False):
            yield from [""] * bool(before) + [terminal.render(report, before)]

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=120, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
