"""The long form, as HTML that needs no other file and no script. Whatever is not written here is escaped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from headrace.explain.picture import colour, draw, draw_memory
from headrace.explain.report import Check, Failure, Line, Listing, Note, Report, Resource, counted, listed

_STYLE = """
.hr{--paper:#fff;--ink:#1f2328;--faint:#59636e;--band:#f3f5f7;--rule:#d8dee4;
  --became:#0b5cad;--done:#1a6f35;--missed:#8a5300;--slow:#b42318;
  background:var(--paper);color:var(--ink);font:15px/1.45 system-ui,sans-serif;padding:8px 20px 24px;text-align:left}
@media(prefers-color-scheme:dark){.hr{--paper:#14181d;--ink:#e6edf3;--faint:#9da7b3;--band:#1e242b;--rule:#363e47;
  --became:#79b8ff;--done:#6fd08c;--missed:#f0b84d;--slow:#ff8f85}}
.hr section,.hr nav{max-width:1000px;margin:0 auto 32px;overflow-wrap:anywhere}
.hr h2{font-size:22px;margin:20px 0 2px;color:inherit}
.hr h3{font-size:16px;margin:26px 0 8px;padding-bottom:4px;border-bottom:1px solid var(--rule);color:inherit}
.hr p{margin:4px 0}.hr a{color:var(--became)}.hr .faint{color:var(--faint);font-weight:400}
.hr code,.hr .row{font:13px/1.55 ui-monospace,"DejaVu Sans Mono",monospace;background:none;color:inherit}
.hr .listing{background:var(--band);border-radius:6px;padding:8px 8px 8px 0;margin:6px 0 14px}
.hr .row{display:flex;white-space:pre-wrap}
.hr .row>span:first-child{flex:none;width:52px;padding-right:12px;text-align:right;color:var(--faint);user-select:none}
.hr .note{margin:2px 0 2px 64px;padding:1px 9px;border-left:3px solid;background:var(--paper);font-size:13.5px}
.hr .note>span{color:var(--ink)}
.hr .became{color:var(--became)}.hr .done{color:var(--done)}.hr .missed{color:var(--missed)}
.hr .slow{color:var(--slow)}.hr .summary{margin-top:12px}.hr .summary .note{margin-left:0}
.hr pre{white-space:pre-wrap;background:var(--band);color:inherit;border-radius:6px;padding:10px;font-size:13px}
.hr svg{max-width:100%;height:auto}.hr summary{cursor:pointer;margin:6px 0}
.hr .key{display:inline-block;width:11px;height:11px;border-radius:2px;margin-right:7px}
.hr .meter{height:10px;border-radius:5px;background:var(--rule);margin:4px 0 6px;overflow:hidden}
.hr .meter>div{height:100%;background:var(--became)}
.hr table{border-collapse:collapse;margin-bottom:18px;font-size:14px;color:inherit}
.hr td{padding:1px 14px 1px 0;text-align:left;vertical-align:top}
.hr td:first-child{text-align:right;min-width:64px;white-space:nowrap;font-variant-numeric:tabular-nums}
"""
_LEGEND = "Numbers are iterations. Thin bars are waits. Teams are drawn as far apart as their rings allow."
_ESTIMATE = "The lines' shares are an estimate: the tiles of data that are live where there are most."
_GUARDS = "Each launch checks these. If one fails, a variant that does not rely on it is compiled and run."


def fragment(reports: Sequence[Report], failures: Sequence[Failure]) -> str:
    """For a notebook: the styles touch nothing outside it."""
    kernels: list[Report | Failure] = [*failures, *reports]
    entries = (f'<li><a href="#kernel{i}">{escape(k.title)}</a> {_settings(k)}</li>' for i, k in enumerate(kernels))
    contents = f"<nav><h2>Kernels</h2><ol>{''.join(entries)}</ol></nav>" if len(kernels) > 1 else ""
    sections = "".join(f'<section id="kernel{i}">{_section(kernel)}</section>' for i, kernel in enumerate(kernels))
    return f'<style>{_STYLE}</style><div class="hr">{contents}{sections or "<p>No kernel was compiled.</p>"}</div>'


def document(reports: Sequence[Report], failures: Sequence[Failure]) -> str:
    names = dict.fromkeys([failure.name for failure in failures] + [report.name for report in reports])
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        f"<title>{escape(', '.join(names) or 'No kernels')} - Headrace</title>"
        "<style>body{margin:0}.hr{min-height:100vh;box-sizing:border-box}</style>"
        f"</head><body>{fragment(reports, failures)}</body></html>\n"
    )


def _settings(kernel: Report | Failure) -> str:
    return _faint(listed(kernel.settings))


def _faint(text: object) -> str:
    return f'<span class="faint">{escape(str(text))}</span>' if text else ""


def _section(kernel: Report | Failure) -> str:
    body = f"<pre>{escape(kernel.message)}</pre>" if isinstance(kernel, Failure) else "\n".join(_report(kernel))
    return f"<h2>{escape(kernel.title)}</h2><p>{_settings(kernel)}</p>{body}"


def _report(report: Report) -> Iterator[str]:
    shown = {Line(each.start.file, each.start.number + i) for each in report.listings for i in range(len(each.lines))}
    yield f'<div class="summary">{"".join(_summary(report))}</div><h3>Source</h3>'
    yield from (_listing(listing, report) for listing in report.listings)
    yield from (_note(note, note.line) for note in report.notes if note.line not in shown)
    for pipeline in report.pipelines:
        yield f"<h3>The loop at {escape(str(pipeline.line))}</h3><p>{_faint(_LEGEND)}</p>"
        yield draw(pipeline)
    yield "<h3>Resources</h3>"
    yield from map(_resource, report.resources)
    spills = "" if report.spill_bytes is None else f"; {counted(report.spill_bytes, 'byte')} spilled"
    yield f"<p><b>occupancy:</b> {escape(report.occupancy)}{spills}</p>"
    if report.guards:
        assumed = [guard for guard in report.guards if guard.state == "assumed"]
        yield f"<h3>Guards</h3><p>{_faint(_GUARDS)}</p>"
        yield _table(_guard(guard) for guard in report.guards if guard not in assumed)
        if assumed:
            heading = f"<summary>{counted(len(assumed), 'condition')} that no launch has failed</summary>"
            yield f"<details>{heading}{_table(map(_guard, assumed))}</details>"


def _summary(report: Report) -> Iterator[str]:
    """What most readers have come for."""
    yield from (_note(note, note.line) for note in report.loops)
    for resource in report.resources:
        most = next((f"; the largest part is for {share.line}" for share in resource.shares if share.line), "")
        yield _note(Note(None, "became", resource.name, resource.summary + most))


def _listing(listing: Listing, report: Report) -> str:
    rows = []
    for number, text in enumerate(listing.lines, listing.start.number):
        rows.append(f'<div class="row"><span>{number}</span><span>{escape(text)}</span></div>')
        rows += map(_note, report.notes_at(Line(listing.start.file, number)))
    return f'<p>{_faint(listing.start)}</p><div class="listing">{"".join(rows)}</div>'


def _note(note: Note, where: Line | None = None) -> str:
    hint = f" <i>Hint: {escape(note.hint)}.</i>" if note.hint else ""
    words = f"<span>{escape(note.message)}.{hint} {_faint(where)}</span>"
    return f'<div class="note {note.outcome}"><b>{escape(note.heading)}:</b> {words}</div>'


def _table(rows: Iterable[Sequence[str]]) -> str:
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table>{body}</table>" if body else ""


def _resource(resource: Resource) -> str:
    remarks = [f"{remark[0].upper()}{remark[1:]}." for remark in resource.remarks]
    remarks += [_ESTIMATE] * (resource.estimated and bool(resource.shares))
    if any(share.start is not None for share in resource.shares):
        gauge = draw_memory(resource)
    else:
        percent = min(100 * (resource.used or 0) / resource.limit, 100)
        gauge = f'<div class="meter"><div style="width:{percent:.1f}%"></div></div>'
    rows = (
        (
            resource.figure(share.amount),
            _key(i) * (share.start is not None) + escape(share.description),
            _faint(share.line),
        )
        for i, share in enumerate(resource.shares)
    )
    heading = f"<p><b>{escape(resource.name)}:</b> {escape(resource.summary)}. {_faint(' '.join(remarks))}</p>"
    return heading + gauge + _table(rows)


def _key(index: int) -> str:
    return f'<span class="key" style="background:{colour(index)}"></span>'


def _guard(check: Check) -> tuple[str, str]:
    style = "faint" if check.state == "assumed" else "missed"
    return f'<span class="{style}">{check.verdict}</span>', f"<code>{escape(check.condition)}</code>"
