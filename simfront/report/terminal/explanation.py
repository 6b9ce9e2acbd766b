"""The summary of an explanation."""

from simfront.report.terminal.page import Page
from simfront.report.terminal.result import show_causes
from simfront.report.words import (
    Document,
    link_words,
)
from simfront.units import format_time


def show_explanation(found: Document, gpu: str | None) -> None:
    page, total_s = Page(), found["iteration_time_s"]
    for sentence in found["summary"].replace(". ", ".\n").splitlines():
        page.line(sentence, "bold")
    show_causes(page, "The busiest rank's time", found["critical_path_s"], total_s)
    page.line(
        f"  If no two collectives met on a link, the iteration would be {format_time(found['contention_s'])} shorter."
    )

    if found["bounds"]:
        page.heading("What it waits for")
        rows = (
            (
                bound["name"],
                f"{bound['op']} on {bound['group']}",
                format_time(bound["exposed_s"]),
                f"{link_words(bound, gpu)}, {bound['utilization']:.0%} busy" if bound["link"] else "latency",
            )
            for bound in found["bounds"]
        )
        page.table("LlrL", ("name", "collective", "time", "bound by"), rows)
    if found["what_ifs"]:
        page.heading("What if you (each was simulated)")
        changes = (
            (
                tried["change"] + ("" if tried["fits"] else "; does not fit in memory"),
                f"{tried['gain']:+.1%}",
                format_time(tried["iteration_time_s"]),
                tried["advice"],
            )
            for tried in found["what_ifs"]
        )
        page.table("LrrL", ("change", "throughput", "iteration", "how"), changes)
    page.diagnostics(found["diagnostics"])
