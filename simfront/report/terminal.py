"""Summaries for people. They are drawn from the same documents that `--json` prints."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from simfront.diagnostics import plural, printable, spans
from simfront.units import format_bit_rate, format_size, format_time

Document = dict[str, Any]

_COSTLIEST = 8
_BAR_WIDTH = 30
_LOG_WIDTH = 120
_CAUSES = {
    "compute": "compute",
    "tp": "tensor parallel",
    "cp": "context parallel",
    "ep": "expert parallel",
    "dp": "data parallel",
    "pp": "pipeline transfers",
    "bubble": "pipeline bubble",
}
_TIERS = {"nvlink": "NVLink", "nic": "GPU to ToR", "aggregation": "ToR to aggregation", "core": "core"}


class _Page:
    """Prints text as text: nothing in it is taken for markup or for a control code."""

    def __init__(self) -> None:
        self._console = Console(highlight=False)
        if not self._console.is_terminal:
            self._console.width = _LOG_WIDTH

    def line(self, text: str, style: str = "") -> None:
        self._print(Text(printable(text), style), soft_wrap=True)

    def heading(self, text: str) -> None:
        print()
        self.line(text, "bold")

    def table(self, align: str, header: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> None:
        """`align` has an l or an r for each column; a capital L marks one that may wrap."""
        table = Table(box=None, show_header=header is not None, header_style="dim", pad_edge=False)
        for index, side in enumerate(align):
            justify = "right" if side == "r" else "left"
            table.add_column(header[index] if header else "", justify=justify, no_wrap=side != "L", overflow="fold")  # type: ignore[arg-type]
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        self._print(Padding.indent(table, 2))

    def _print(self, content: Text | Padding, *, soft_wrap: bool = False) -> None:
        with self._console.capture() as captured:
            self._console.print(content, soft_wrap=soft_wrap)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))

    def diagnostics(self, diagnostics: list[Document]) -> None:
        if diagnostics:
            self.heading("Assumptions and warnings")
            self.table("lL", None, ((found["severity"], _sentence(found)) for found in diagnostics))


def _sentence(found: Document) -> str:
    place = f"{found['file'].rpartition('/')[2]}:{spans(found['lines'])}: " if found["lines"] else ""
    return f"{place}{found['message']}" + (f" ({found['help']})" if found["help"] else "")


def _degrees(parallelism: dict[str, int]) -> str:
    return ", ".join(f"{name} {size}" for name, size in parallelism.items() if size > 1) or "no parallelism"


def show_result(result: Document) -> None:
    page, total_s = _Page(), result["iteration_time_s"]
    page.line(f"Iteration time: {format_time(total_s)}", "bold")
    page.line(
        f"{result['workload']} on {result['cluster']}: {plural(result['gpus'], 'GPU')}, "
        f"{_degrees(result['parallelism'])}; profile {result['profile']}"
    )
    if result["mfu"] is not None:
        page.line(f"{result['tokens_per_s']:,.0f} tokens/s, MFU {result['mfu']:.1%}")

    if parts := [(cause, seconds) for cause, seconds in result["breakdown_s"].items() if seconds > 1e-12 * total_s]:
        page.heading("Where it goes (communication counts only where it is waited for)")
        rows = (
            (
                _CAUSES[cause],
                format_time(seconds),
                f"{seconds / total_s:.1%}",
                "#" * round(_BAR_WIDTH * seconds / total_s),
            )
            for cause, seconds in parts
        )
        page.table("lrrl", None, rows)

    if costly := [entry for entry in result["collectives"] if entry["time_s"] > 0]:
        more = f" ({_COSTLIEST} of {len(costly):,})" if len(costly) > _COSTLIEST else ""
        page.heading(f"Costliest collectives{more}")
        page.table(
            "LLlrrrr",
            ("name", "op", "group", "size", "calls", "each", "bus GB/s"),
            (
                (
                    entry["name"],
                    entry["op"],
                    f"{entry['group']} {entry['ranks']}",
                    format_size(entry["bytes"]),
                    f"{entry['count']:,}",
                    format_time(entry["time_s"]),
                    f"{entry['busbw_bytes_per_s'] / 1e9:,.1f}",
                )
                for entry in costly[:_COSTLIEST]
            ),
        )

    link = result["bottleneck"]
    page.heading("Busiest link")
    page.line(
        f"  {link['link']} ({_TIERS[link['tier']]}), at {link['utilization']:.1%} of its rate over the iteration"
        if link["link"]
        else "  none: no link carried traffic"
    )
    page.diagnostics(result["diagnostics"])


def show_job(job: Document) -> None:
    page = _Page()
    page.line(
        f"{job['parameters']:,} parameters on {plural(job['gpus'], 'GPU')}: {_degrees(job['parallelism'])}", "bold"
    )
    if job["collectives"]:
        page.heading("Collectives on one rank, per iteration")
        page.table(
            "rLllrr",
            ("stage", "name", "op", "group", "size", "calls"),
            (
                (
                    str(entry["stage"]),
                    entry["name"],
                    entry["op"],
                    f"{entry['group']} {entry['ranks']}",
                    format_size(entry["bytes"]),
                    f"{entry['count']:,}",
                )
                for entry in job["collectives"]
            ),
        )
    page.diagnostics(job["diagnostics"])


def show_cluster(cluster: Document) -> None:
    page = _Page()
    page.line(f"{cluster['name']}: {cluster['gpus']:,} x {cluster['gpu'] or 'GPU'}", "bold")
    facts = [
        ("hosts", f"{cluster['hosts']:,} of {plural(cluster['gpus_per_host'], 'GPU')}"),
        ("switches", f"{cluster['switches']:,}, and {plural(cluster['nvswitches'], 'NVSwitch', 'NVSwitches')}"),
        ("links", f"{cluster['links']:,}"),
        ("routing", cluster["routing"]),
    ]
    for key, label in (("oversubscription", "ToR"), ("core_oversubscription", "core")):
        if cluster[key] is not None:
            spare = " (more capacity up than down)" if cluster[key] < 1 else ""
            facts.append((f"{label} oversubscription", f"{cluster[key]:.4g}:1{spare}"))
    page.table("ll", None, facts)
    page.heading("Links")
    page.table(
        "lrrr",
        ("tier", "count", "rate", "latency"),
        (
            (
                _TIERS[kind["tier"]],
                f"{kind['links']:,}",
                format_bit_rate(kind["rate_bytes_per_s"]),
                format_time(kind["latency_s"]),
            )
            for kind in cluster["tiers"]
        ),
    )
    page.diagnostics(cluster["diagnostics"])


def show_families(listing: Document) -> None:
    page = _Page()
    page.table(
        "lllL",
        ("family", "GPU", "NIC", ""),
        (
            (entry["name"], entry["gpu"], format_bit_rate(entry["nic_bytes_per_s"]), entry["description"])
            for entry in listing["families"]
        ),
    )
    page.heading("Name one as FAMILY[GPUS][:key=value,...], such as hpn-dual2048:gpu=H100,oversubscription=2")
    page.table("lL", None, [("keys", ", ".join(listing["keys"]))])
