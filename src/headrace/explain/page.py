"""The long form, as HTML that needs no other file and no script. Whatever is not written here is escaped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from headrace.explain.picture import draw
from headrace.explain.report import Check, Line, Listing, Note, Report, Resource, counted

_STYLE = """
.hr{--paper:#fff;--ink:#1f2328;--faint:#59636e;--band:#f3f5f7;--rule:#d8dee4;
  --became:#0b5cad;--done:#1a6f35;--missed:#8a5300;
  background:var(--paper);color:var(--ink);font:15px/1.45 system-ui,sans-serif;padding:8px 20px 24px;text-align:left}
@media(prefers-color-scheme:dark){.hr{--paper:#14181d;--ink:#e6edf3;--faint:#9da7b3;--band:#1e242b;--rule:#363e47;
  --became:#79b8ff;--done:#6fd08c;--missed:#f0b84d}}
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
.hr .wide{overflow-x:auto}
.hr .meter{height:10px;border-radius:5px;background:var(--rule);margin:4px 0 6px;overflow:hidden}
.hr .meter>div{height:100%;background:var(--became)}
.hr table{border-collapse:collapse;margin-bottom:18px;font-size:14px;color:inherit}
.hr td{padding:1px 14px 1px 0;text-align:left;vertical-align:top}
.hr td:first-child{text-align:right;min-width:64px;white-space:nowrap;font-variant-numeric:tabular-nums}
"""
_VERDICTS = {"assumed": "assumed", "failed": "a launch failed", "refused": "compiled without"}


def fragment(reports: Sequence[Report]) -> str:
    """For a notebook: the styles touch nothing outside it."""
    entries = (f'<li><a href="#kernel{i}">{escape(r.title)}</a> {_settings(r)}</li>' for i, r in enumerate(reports))
    contents = f"<nav><h2>Kernels</h2><ol>{''.join(entries)}</ol></nav>" if len(reports) > 1 else ""
    sections = "".join(f'<section id="kernel{i}">{_report(report)}</section>' for i, report in enumerate(reports))
    return f'<style>{_STYLE}</style><div class="hr">{contents}{sections or "<p>No kernel was compiled.</p>"}</div>'


def document(reports: Sequence[Report]) -> str:
    title = escape(", ".join(dict.fromkeys(report.name for report in reports)) or "No kernels")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f'<meta name="color-scheme" content="light dark"><title>{title} - Headrace</title>'
        "<style>body{margin:0}.hr{min-height:100vh;box-sizing:border-box}</style>"
        f"</head><body>{fragment(reports)}</body></html>\n"
    )


def _settings(report: Report) -> str:
    return _faint(", ".join(f"{name}={value}" for name, value in report.settings.items()))


def _faint(text: object) -> str:
    return f'<span class="faint">{escape(str(text))}</span>' if text else ""


def _report(report: Report) -> str:
    listed = {Line(each.start.file, each.start.number + i) for each in report.listings for i in range(len(each.lines))}
    parts = [f"<h2>{escape(report.title)}</h2><p>{_settings(report)}</p><h3>Source</h3>"]
    parts += [_listing(listing, report) for listing in report.listings]
    parts += [_note(note, note.line) for note in report.notes if note.line not in listed]
    for pipeline in report.pipelines:
        legend = "Numbers are iterations. Thin bars are waits. Teams are drawn as far apart as their rings allow."
        parts.append(f"<h3>The loop at {escape(str(pipeline.line))}</h3><p>{_faint(legend)}</p>")
        parts.append(f'<div class="wide">{draw(pipeline)}</div>')
    spills = "" if report.spill_bytes is None else f"; {counted(report.spill_bytes, 'byte')} spilled"
    parts += ["<h3>Resources</h3>", *map(_resource, report.resources)]
    parts.append(f"<p><b>occupancy</b> {escape(report.occupancy)}{spills}</p>")
    if report.guards:
        legend = "Each launch checks these. If one fails, a variant that does not rely on it is compiled and run."
        parts += [f"<h3>Guards</h3><p>{_faint(legend)}</p>", _table(map(_guard, report.guards))]
    return "\n".join(parts)


def _listing(listing: Listing, report: Report) -> str:
    rows = []
    for number, text in enumerate(listing.lines, listing.start.number):
        rows.append(f'<div class="row"><span>{number}</span><span>{escape(text)}</span></div>')
        rows += map(_note, report.notes_at(Line(listing.start.file, number)))
    return f'<p>{_faint(listing.start)}</p><div class="listing">{"".join(rows)}</div>'


def _note(note: Note, where: Line | None = None) -> str:
    hint = f" <i>Try: {escape(note.hint)}.</i>" if note.hint else ""
    words = f"<span>{escape(note.message)}.{hint} {_faint(where)}</span>"
    return f'<div class="note {note.outcome}"><b>{escape(note.heading)}</b> {words}</div>'


def _table(rows: Iterable[Sequence[str]]) -> str:
    return "<table>" + "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows) + "</table>"


def _resource(resource: Resource) -> str:
    percent = min(100 * (resource.used or 0) / resource.limit, 100)
    remark = _faint(f"({resource.remark})" if resource.remark else "")
    return (
        f"<p><b>{escape(resource.name)}</b> {escape(resource.summary)} {remark}</p>"
        f'<div class="meter"><div style="width:{percent:.1f}%"></div></div>'
        + _table((f"{share.amount:,}", escape(share.what), _faint(share.line)) for share in resource.shares)
    )


def _guard(check: Check) -> tuple[str, str]:
    style = "faint" if check.state == "assumed" else "missed"
    return f'<span class="{style}">{_VERDICTS[check.state]}</span>', f"<code>{escape(check.condition)}</code>"
