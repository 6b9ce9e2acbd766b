"""What a notebook shows for a job, a cluster, a result and a check report. All text is escaped here, in `_text`."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from simfront.phrases import plural, printable, spans
from simfront.report.plots import CAUSES, label
from simfront.report.terminal.cluster import TIERS
from simfront.report.terminal.page import degrees
from simfront.units import format_bit_rate, format_size, format_time
from simfront.workload.job import SETTINGS

Document = Mapping[str, Any]

_COLOURS = {"error": "#D55E00", "warning": "#B87A00", "note": "#808080"}
_COSTLIEST = 6
_FINDINGS_SHOWN = 100


class _Markup(str):
    """HTML that was made here."""


def job_html(settings: Document) -> str:
    """`settings` are those that the job gives."""
    rows = [
        (each.name, label(settings[each.name]), each.metadata["summary"].partition(" (default")[0])
        for each in SETTINGS
        if each.name in settings
    ]
    return _card("Job", _table(None, rows) if rows else _line("every setting is at its default"))


def cluster_html(cluster: Document) -> str:
    facts = [
        f"{plural(cluster['hosts'], 'host')} of {cluster['gpus_per_host']}",
        plural(cluster["switches"], "switch", "switches"),
        f"{cluster['routing']} routing",
    ]
    for key, tier in (("oversubscription", "ToR"), ("core_oversubscription", "core")):
        if cluster[key] is not None:
            facts.append(f"{tier} oversubscription {cluster[key]:.4g}:1")
    links = (
        (
            TIERS[kind["tier"]],
            f"{kind['links']:,}",
            format_bit_rate(kind["rate_bytes_per_s"]),
            format_time(kind["latency_s"]),
        )
        for kind in cluster["tiers"]
    )
    return _card(
        f"{cluster['name']}: {cluster['gpus']:,} x {cluster['gpu'] or 'GPU'}",
        _line(", ".join(facts)),
        _table(("links", "count", "rate", "latency"), links),
        findings_html(cluster["diagnostics"]),
    )


def result_html(result: Document) -> str:
    total_s = result["iteration_time_s"]
    lines = [
        f"{result['workload']} on {result['cluster']}: {plural(result['gpus'], 'GPU')}, "
        f"{degrees(result['parallelism'])}; profile {result['profile']}"
    ]
    if result.get("slowdown"):
        healthy = format_time(result["healthy_time_s"])
        lines.append(f"{result['slowdown'] - 1:+.2%} against the healthy {healthy}, with {', '.join(result['faults'])}")
    if result["mfu"] is not None:
        memory = format_size(result["peak_memory_bytes"])
        lines.append(f"{result['tokens_per_s']:,.0f} tokens/s, MFU {result['mfu']:.1%}, peak memory {memory} a GPU")
    if (link := result["bottleneck"])["link"]:
        lines.append(f"Busiest link: {link['link']} ({TIERS[link['tier']]}), at {link['utilization']:.1%} of its rate")
    causes = (
        (CAUSES[cause][0], format_time(seconds), f"{seconds / total_s:.1%}", _bar(seconds / total_s, CAUSES[cause][1]))
        for cause, seconds in result["breakdown_s"].items()
        if seconds > 1e-12 * total_s
    )
    calls = [
        (
            *(entry["name"], entry["op"], f"{entry['group']} {entry['ranks']}"),
            *(format_size(entry["bytes"]), f"{entry['count']:,}", format_time(entry["time_s"])),
        )
        for entry in result["collectives"][:_COSTLIEST]
    ]
    return _card(
        f"Iteration time: {format_time(total_s)}",
        *map(_line, lines),
        _table(None, causes),
        _table(("costliest collectives", "op", "group", "size", "calls", "each"), calls) if calls else "",
        findings_html(result["diagnostics"]),
    )


def check_html(report: Document) -> str:
    severities = [found["severity"] for found in report["diagnostics"]]
    counts = ", ".join(plural(severities.count(severity), severity) for severity in dict.fromkeys(severities))
    verdict = f"{'ok' if report['ok'] else 'failed'}: {counts or 'nothing found'}"
    return _card(verdict, findings_html(report["diagnostics"]))


def findings_html(diagnostics: Sequence[Document]) -> str:
    """Errors and warnings are in view, and notes a click away."""
    grave = [found for found in diagnostics if found["severity"] != "note"]
    notes = [found for found in diagnostics if found["severity"] == "note"]
    folded = f"<details><summary>{plural(len(notes), 'note')}</summary>{_findings(notes)}</details>"
    return _findings(grave) + folded * bool(notes)


def _findings(diagnostics: Sequence[Document]) -> str:
    parts = []
    for found in diagnostics[:_FINDINGS_SHOWN]:
        colour, place = _COLOURS[found["severity"]], found["file"] or ""
        place += f":{spans(found['lines'])}" if place and found["lines"] else ""
        parts += [
            f'<div style="margin:6px 0;padding-left:8px;border-left:3px solid {colour}">',
            f'<b style="color:{colour}">{_text(found["severity"])}[{_text(found["code"])}]</b> ',
            _text(found["message"]),
            f"<br><code>{_text(place)}</code>" * bool(place),
            f"<br><code>{_text(' '.join((found['excerpt'] or '').split()))}</code>" * bool(found["excerpt"]),
            f"<br><i>help:</i> {_text(found['help'])}" * bool(found["help"]),
            "</div>",
        ]
    hidden = len(diagnostics) - _FINDINGS_SHOWN
    whole = "".join(parts) + (_line(f"and {hidden:,} more, in .diagnostics") if hidden > 0 else "")
    return whole and _plain(whole)


def _card(title: str, *parts: str) -> str:
    return _plain(f'<div style="font-size:1.15em"><b>{_text(title)}</b></div>{"".join(parts)}')


def _plain(markup: str) -> str:
    """The classes keep MathJax from taking dollar signs for a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def _line(text: str) -> str:
    return f"<div>{_text(text)}</div>"


def _table(header: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{_text(cell)}</{tag}>' for cell in cells) + "</tr>"

    body = (line("th", header) if header else "") + "".join(line("td", row) for row in rows)
    return f'<table style="margin:8px 0">{body}</table>'


def _bar(share: float, colour: str) -> _Markup:
    return _Markup(f'<div style="width:{240 * share:.0f}px;height:12px;background:{colour}"></div>')


def _text(text: str) -> str:
    return text if isinstance(text, _Markup) else html.escape(printable(str(text)))
