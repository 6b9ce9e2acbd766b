"""The summary of a run."""

from bisect import bisect_left
from collections.abc import Mapping

from simfront.diagnostics.phrases import plural, spans
from simfront.render.labels import CAUSE_NAMES, Document, call_cells, causes, link_label, run_facts, training_facts
from simfront.render.terminal.printer import Printer
from simfront.units import format_size, format_time

_COSTLIEST, _WORST_PORTS = 8, 3
_BAR_WIDTH = 30


def show_jobs(printer: Printer, document: Document, gpu: str | None) -> None:
    printer.line(f"{plural(len(document['jobs']), 'job')} on {document['jobs'][0]['cluster']}", "bold")
    rows = (
        (
            str(number),
            job["workload"],
            f"{job['gpus']:,}",
            *(format_time(job[key]) for key in ("alone_time_s", "iteration_time_s")),
            f"{job['iteration_time_s'] / job['alone_time_s'] - 1:+.2%}" if job["alone_time_s"] else "",
        )
        for number, job in enumerate(document["jobs"], 1)
    )
    printer.table("rLrrrr", ("job", "workload", "GPUs", "alone", "together", ""), rows)
    for number, job in enumerate(document["jobs"], 1):
        printer.heading(f"Job {number}")
        show_result(printer, job, gpu)


def show_result(printer: Printer, result: Document, gpu: str | None) -> None:
    total_s = result["iteration_time_s"]
    printer.line(f"Iteration time: {format_time(total_s)}", "bold")
    for line in run_facts(result):
        printer.line(line)
    if training := result["training"]:
        printer.heading(f"Training on {training['tokens']:,} tokens")
        printer.table("lL", None, training_facts(result))
    show_causes(
        printer, "Where it goes (communication counts only where it is waited for)", result["breakdown_s"], total_s
    )
    _show_collectives(printer, result)
    link = result["bottleneck"]
    printer.heading("Busiest link")
    printer.line(
        f"  {link_label(link, gpu)}, at {link['utilization']:.1%} of its rate over the iteration"
        if link["link"]
        else "  none: no link carried traffic"
    )
    _show_congestion(printer, result["congestion"])
    printer.diagnostics(result["diagnostics"])


def _show_congestion(printer: Printer, congestion: Document) -> None:
    if not congestion["ports"]:
        return
    keys = ("marks", "pauses", "drops")
    rows = [
        (port["link"], *(f"{port[key]:,}" for key in keys), format_size(port["peak_queue_bytes"]))
        for port in (*congestion["ports"][:_WORST_PORTS], {**congestion, "link": "all ports"})
    ]
    printer.heading("Congestion")
    printer.table("lrrrr", ("link", "ECN marks", "PFC pauses", "drops", "longest queue"), rows)
    if times_s := congestion["flow_completion_s"]:
        half, most, every = (format_time(times_s[key]) for key in ("p50", "p99", "max"))
        printer.line(f"  Half the flows end within {half}, 99% within {most}, and all within {every}.")


def _show_collectives(printer: Printer, result: Document) -> None:
    timed = bisect_left(result["collectives"], True, key=lambda entry: entry["time_s"] <= 0)  # They come first.
    if not (shown := result["collectives"][: min(timed, _COSTLIEST)]):
        return
    printer.heading("Costliest collectives" + (f" ({len(shown)} of {timed:,})" if len(shown) < timed else ""))
    align, header = "LLlrrrr", ["name", "op", "group", "size", "calls", "each", "bus GB/s"]
    rows = [[*call_cells(entry), f"{entry['busbw_bytes_per_s'] / 1e9:,.1f}"] for entry in shown]
    if any(len(entry["stages"]) < result["parallelism"]["pp"] for entry in shown):
        align, header = f"{align}L", [*header, "stages"]
        rows = [[*row, spans(entry["stages"])] for row, entry in zip(rows, shown, strict=True)]
    printer.table(align, header, rows)


def show_causes(printer: Printer, heading: str, times_s: Mapping[str, float], total_s: float) -> None:
    if parts := causes(times_s, total_s):
        printer.heading(heading)
        rows = (
            (
                CAUSE_NAMES[cause],
                format_time(seconds),
                f"{seconds / total_s:.1%}",
                "#" * round(_BAR_WIDTH * seconds / total_s),
            )
            for cause, seconds in parts.items()
        )
        printer.table("lrrl", None, rows)
