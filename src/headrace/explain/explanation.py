"""Reports, in each of their forms."""

from __future__ import annotations

import dataclasses
import io
import json
from collections.abc import Iterable, Iterator

from rich.console import Console, RenderableType

from headrace._version import release
from headrace.explain import page, picture, terminal
from headrace.explain.report import FORMAT, Failure, Report

PLAIN_WIDTH = 120  # where there is no terminal to ask


class Explanation:
    """Prints as the short form, and draws itself in a notebook as the long one."""

    def __init__(self, reports: Iterable[Report], failures: Iterable[Failure] = ()) -> None:
        self._reports, self._failures = list(reports), list(failures)

    def html(self) -> str:
        """A self-contained page."""
        return page.document(self._reports, self._failures)

    def json(self) -> str:
        """For tools. docs/explain.md lists the fields."""
        whole = {"format": FORMAT, "release": release, "kernels": self._reports, "failures": self._failures}
        return json.dumps(whole, indent=1, default=dataclasses.asdict)

    def pictures(self) -> list[str]:
        """Each pipeline as an SVG document."""
        return [picture.draw(pipeline) for report in self._reports for pipeline in report.pipelines]

    def _repr_html_(self) -> str:
        return page.fragment(self._reports, self._failures)

    def __rich_console__(self, console: Console, options: object) -> Iterator[RenderableType]:
        parts = [*map(terminal.render, self._reports, [None, *self._reports])]
        for i, part in enumerate([*parts, *map(terminal.render_failure, self._failures)]):
            yield from [""] * (i > 0)
            yield from part

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=PLAIN_WIDTH, color_system=None, force_jupyter=False).print(self)
        return text.getvalue().rstrip()
