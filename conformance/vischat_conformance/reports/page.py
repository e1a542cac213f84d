"""One self-contained HTML page, with each failure's error drawn over its picture."""

import base64
import io
from html import escape

import numpy as np
from PIL import Image

from vischat_conformance.outcome import CaseOutcome, Check, ErrorMap, Report, Stage, Status
from vischat_conformance.reports.grid import (
    Cell,
    by_pair,
    deviations_followed,
    notes,
    stage_cells,
)

FIGURE_SIDE = 360
CLASSES = {Status.PASSED: "pass", Status.FAILED: "fail", Status.EXPECTED: "known", None: "none"}
STYLE = """
:root { color-scheme: light dark; --line: #8884; --pass: light-dark(#176b34, #6fd08c);
  --fail: light-dark(#b3261e, #ff8a80); --known: light-dark(#8a5a00, #f0c05a); }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; } h3 { margin: 0; } p { margin: .35rem 0; overflow-wrap: anywhere; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .6rem; border-bottom: 1px solid var(--line); white-space: nowrap; }
td, thead th { text-align: right; } tr > :first-child { text-align: left; }
tbody th { font-weight: normal; }
.pass { color: var(--pass); } .known { color: var(--known); } .none, .note { opacity: .7; }
.fail { color: var(--fail); font-weight: 600; } .verdict { font-size: 1.2rem; }
article { border: 1px solid var(--line); border-radius: 8px; padding: 1rem; margin: 1rem 0; }
figure { display: inline-block; margin: .6rem .8rem 0 0; max-width: 100%; vertical-align: top; }
svg { display: block; max-width: 100%; height: auto; } figcaption { font-size: .85rem; }
summary { cursor: pointer; margin-top: .5rem; }
"""


def to_html(report: Report) -> str:
    pairs = by_pair(report)
    faulty = [outcome for outcome in report.outcomes if outcome.first_fault]
    faulty.sort(key=lambda outcome: outcome.status != Status.FAILED)
    remarks = [f'<p class="fail">Stale: {escape(line)}</p>' for line in report.stale] + [
        f'<p class="note">Deviation <b>{escape(name)}</b>, judged against the trained behaviour: '
        f"{escape(', '.join(cases))}</p>"
        for name, cases in deviations_followed(report).items()
    ]
    remarks += [f'<p class="note">{escape(line)}</p>' for line in notes(report)]
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Conformance: {escape(report.summary)}</title><style>{STYLE}</style>
<h1>Conformance report</h1>
<p class="verdict {"pass" if report.ok else "fail"}">{escape(report.summary)}</p>
<p>{escape(report.backend)}</p>
<p class="note">Profile {escape(report.profile)}, against llama.cpp
{escape(str(report.reference.get("commit")))}. Figures are the worst error: of a row, over its
length; of a logit, over the logits' standard deviation.</p>
{"".join(remarks)}
<h2>Pairs</h2>{_table(pairs)}
<details><summary>Every case</summary>
{_table({outcome.case.id: [outcome] for outcome in report.outcomes})}</details>
{"<h2>Failures</h2>" if faulty else ""}{"".join(map(_failure, faulty))}
</html>
"""


def _table(groups: dict[str, list[CaseOutcome]]) -> str:
    def cell(item: Cell) -> str:
        return f'<td class="{CLASSES[item.status]}">{item.text}</td>'

    lines = []
    for name, outcomes in groups.items():
        fault = next((outcome for outcome in outcomes if outcome.first_fault), None)
        label = f'<a href="#{escape(fault.case.id)}">{escape(name)}</a>' if fault else escape(name)
        lines.append(f"<tr><th>{label}</th>{''.join(map(cell, stage_cells(outcomes)))}</tr>")
    header = "".join(f"<th>{name}</th>" for name in ("name", *Stage))
    body = "\n".join(lines)
    return f'<div class="scroll"><table><thead><tr>{header}<tbody>{body}</table></div>'


def _failure(outcome: CaseOutcome) -> str:
    first = outcome.first_fault
    assert first is not None
    others = [c for c in outcome.checks if c.status != Status.PASSED and c is not first]
    rest = "".join(f"<p><b>{c.stage}</b>: {escape('. '.join(c.explanation))}</p>" for c in others)
    return (
        f'<article id="{escape(outcome.case.id)}"><h3>{escape(outcome.case.id)} '
        f'<span class="{CLASSES[first.status]}">{first.status} at {first.stage}</span></h3>'
        + "".join(f"<p>{escape(line)}</p>" for line in first.explanation)
        + _figures(first)
        + (f"<details><summary>Other stages that fail</summary>{rest}</details>" if rest else "")
        + "</article>\n"
    )


def _figures(check: Check) -> str:
    if not check.maps or check.error is None or check.limit is None:
        return ""
    side = FIGURE_SIDE if len(check.maps) <= 2 else FIGURE_SIDE // 2
    figures = "".join(_figure(each, check.limit, check.error, side) for each in check.maps)
    return (
        f'<div>{figures}</div><p class="note">A disc marks each place that is over the limit. It '
        f"grows with the error, up to {check.error:.2%} for the yellow one.</p>"
    )


def _figure(error_map: ErrorMap, limit: float, worst: float, side: int) -> str:
    picture = Image.fromarray(error_map.pixels.clip(0, 255).astype(np.uint8))
    width, height = (max(8, length * side // max(picture.size)) for length in picture.size)
    encoded = io.BytesIO()
    picture.resize((width, height)).save(encoded, "JPEG", quality=70)
    step_y, step_x = np.divide((height, width), error_map.errors.shape)

    def disc(x: int, y: int, error: float) -> str:
        share = error / worst if error < worst else 1
        radius = min(step_x, step_y) * (0.1 + 0.35 * share)
        return (
            f'<circle cx="{(x + 0.5) * step_x:.1f}" cy="{(y + 0.5) * step_y:.1f}" r="{radius:.1f}" '
            f'fill="{"#fe0" if share == 1 else "#e11"}"><title>x={x} y={y}: {error:.2%}</title>'
            "</circle>"
        )

    discs = [disc(x, y, e) for (y, x), e in np.ndenumerate(error_map.errors) if e > limit]
    return (
        f'<figure><svg role="img" aria-label="Errors over {error_map.title}" width="{width}" '
        f'height="{height}" viewBox="0 0 {width} {height}">'
        f'<image width="{width}" height="{height}" '
        f'href="data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"/>'
        f'<g fill-opacity=".65" stroke="#fff" stroke-width=".7">{"".join(discs)}</g></svg>'
        f"<figcaption>{error_map.title}</figcaption></figure>"
    )
