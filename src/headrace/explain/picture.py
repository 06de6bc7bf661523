"""Pictures, as SVG: of a pipeline, and of shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from itertools import groupby

from headrace.explain.report import Pipeline, Resource, Ring, Step

_LEFT, _TRIP, _ROW, _MARGIN = 320, 62, 22, 12
_MAP = 960  # the width that stands for all of a memory
_HUES = 212, 28, 150, 335, 262, 50, 185, 0
_STYLE = (
    ".hr-picture{--paper:#fff;--ink:#1f2328;--faint:#59636e;--band:#f3f5f7;--light:82%;font:12px system-ui,sans-serif}"
    "@media(prefers-color-scheme:dark){"
    ".hr-picture{--paper:#14181d;--ink:#e6edf3;--faint:#9da7b3;--band:#1e242b;--light:29%}}"
    ".hr-picture text{fill:var(--ink);dominant-baseline:central}"
    ".hr-picture .faint{fill:var(--faint)}.hr-picture .head{font-weight:600}.hr-picture .mid{text-anchor:middle}"
    ".hr-picture .end{text-anchor:end}.hr-picture .dark{fill:#14181d}"
    ".hr-picture .paper{fill:var(--paper)}.hr-picture .band{fill:var(--band)}"
    + "".join(f".hr-picture .i{i}{{fill:hsl({hue} 65% var(--light))}}" for i, hue in enumerate(_HUES))
)


def draw(pipeline: Pipeline) -> str:
    """Time runs to the right, and each iteration keeps one colour through every step and slot."""
    trips, y = max(pipeline.stages + 4, 8), _MARGIN
    shapes = [_label(y, "trip", "faint", _LEFT - 34)]
    shapes += [_label(y, str(trip), "faint mid", _x(trip + 0.5)) for trip in range(trips)]
    for team, steps in groupby(pipeline.steps, lambda step: step.team):
        shapes.append(_heading(y := y + _ROW, team, trips))
        for step in steps:
            shapes += _step(y := y + _ROW, step, trips)
    for ring in pipeline.rings:
        shapes.append(_heading(y := y + _ROW, f"ring of {_named(ring)}", trips))
        for slot in range(ring.slots):
            shapes += _slot(y := y + _ROW, ring, slot, trips)
    return _document(f"The pipeline of the loop at {pipeline.line}", _x(trips) + _MARGIN, y + _ROW + _MARGIN, shapes)


def draw_memory(resource: Resource) -> str:
    """Addresses run to the right, up to the chip's limit. Buffers that take turns lie one under another."""
    scale, shapes = _MAP / resource.limit, []
    lanes: list[list[range]] = []
    for i, share in enumerate(resource.shares):
        if share.start is None:
            continue
        span = range(share.start, share.start + share.amount)
        free = (lane for lane in lanes if all(span.start >= other.stop or other.start >= span.stop for other in lane))
        if (lane := next(free, None)) is None:
            lanes.append(lane := [])
        lane.append(span)
        x, y, width = span.start * scale, lanes.index(lane) * _ROW, max(share.amount * scale - 1, 1)
        box = f'x="{x:.1f}" y="{y + 1}" width="{width:.1f}" height="{_ROW - 2}" rx="2" fill="{colour(i)}"'
        shapes.append(f"<rect {box}><title>{escape(share.what)}</title></rect>")
        if share.line and width > 60:
            shapes.append(_label(y, f"line {share.line.number}", "mid dark", x + width / 2))
    bottom = len(lanes) * _ROW
    axis = [_label(bottom, "0", "faint", 0), _label(bottom, f"{resource.limit:,}", "faint end", _MAP)]
    band = f'<rect class="band" width="{_MAP}" height="{bottom}" rx="3"/>'
    return _document(f"A map of {resource.name}", _MAP, bottom + _ROW, [band, *shapes, *axis])


def colour(index: int) -> str:
    """Of a buffer in the map, on light paper and on dark."""
    return f"hsl({_HUES[index % len(_HUES)]} 65% 70%)"


def _document(title: str, width: float, height: float, shapes: list[str]) -> str:
    """It can also stand inside a page."""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="hr-picture" role="img" width="{width:g}" height="{height}" '
        f'viewBox="0 0 {width:g} {height}"><title>{escape(title)}</title>'
        f'<style>{_STYLE}</style><rect class="paper" width="100%" height="100%" rx="6"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def _named(ring: Ring) -> str:
    more = len(ring.contents) - 3
    return " + ".join(ring.contents[:3]) + f" and {more} more" * (more > 0)


def _x(trip: float) -> float:
    return _LEFT + trip * _TRIP


def _label(y: int, text: str, kind: str = "", x: float = 2 * _MARGIN) -> str:
    return f'<text x="{x:g}" y="{y + _ROW // 2}" class="{kind}">{escape(text)}</text>'


def _heading(y: int, text: str, trips: int) -> str:
    band = f'<rect class="band" x="{_MARGIN}" y="{y + 2}" width="{_x(trips) - _MARGIN:g}" height="{_ROW - 4}" rx="3"/>'
    return band + _label(y, text, "head", _MARGIN + 5)


def _bar(y: int, start: float, end: float, iteration: int, thin: bool = False) -> str:
    inset = 8 if thin else 2
    box = f'x="{_x(start) + 2:g}" y="{y + inset}" width="{(end - start) * _TRIP - 4:g}" height="{_ROW - 2 * inset}"'
    number = "" if thin else _label(y, str(iteration), "mid", _x((start + end) / 2))
    return f'<rect class="i{iteration % len(_HUES)}" {box} rx="3"/>{number}'


def _step(y: int, step: Step, trips: int) -> Iterator[str]:
    waits = step.kind == "wait"
    yield _label(y, step.label, "faint" * waits)
    if step.line and not waits:
        yield _label(y, f"line {step.line.number}", "faint", _LEFT - 66)
    yield from (_bar(y, trip, trip + 1, trip - step.stage, waits) for trip in range(step.stage, trips))


def _slot(y: int, ring: Ring, slot: int, trips: int) -> Iterator[str]:
    """Where a slot is refilled in the trip that empties it, the two iterations share that trip."""
    yield _label(y, f"slot {slot}", "faint")
    overlap = 0.5 * (ring.freed - ring.filled >= ring.slots)
    for iteration in range(slot, trips - ring.filled, ring.slots):
        start, end = iteration + ring.filled + overlap, iteration + ring.freed + 1 - overlap
        yield _bar(y, start, min(end, trips), iteration)
