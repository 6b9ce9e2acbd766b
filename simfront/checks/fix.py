"""`check --fix`, and the same repairs for the files that simfront itself writes."""

from dataclasses import replace
from pathlib import Path

from simfront.checks.conf import STOCK_RATES
from simfront.checks.kinds import Kind
from simfront.checks.repair import Change, Mender
from simfront.checks.rewrite import repaired
from simfront.checks.runner import Inspection
from simfront.checks.target import NS3, Target, make_target
from simfront.checks.topology import check_cluster
from simfront.checks.workload import check_trace, check_workload_file
from simfront.cluster.model import Cluster
from simfront.diagnostics import Diagnostic, Findings, SimfrontError, refuse
from simfront.formats.simai_workload import parse_workload
from simfront.report.files import check_writable, write_files
from simfront.workload.trace import Trace

# What is written must not depend on the environment of whoever writes it, beyond the latency that repairs state.
_EXPORT = make_target(NS3, None, False, {})


def fix_workload(
    files: list[str], cluster: str | None, conf: str | None, target: Target, output: Path
) -> tuple[list[Change], list[Diagnostic]]:
    """Write a repaired copy of the one workload among the files. Return the changes, and what is left to say."""
    check_writable(output.parent, [output.name])
    inspection = Inspection(target)
    for name in files:
        inspection.add(name)
    texts = inspection.texts[Kind.WORKLOAD]
    if len(texts) != 1:
        fault = refuse("cannot-fix", f"--fix repairs one workload, and {len(texts)} are given", "name exactly one")
        raise SimfrontError([*fault.diagnostics, *inspection.said])
    fabric = inspection.check_clusters(cluster, conf)
    # The repairs are for ns-3, the stricter reader; they do the other targets no harm.
    strictest, file = replace(target, back_end=NS3), parse_workload(texts[0])
    judged = check_workload_file(texts[0], file, fabric, strictest)
    lines, changes, notes = repaired(texts[0], file, judged, fabric, conf, strictest)
    write_files(output.parent, {output.name: lines})

    again = Inspection(target)
    again.add(output, Kind.WORKLOAD)
    again.check_workloads(fabric)
    return changes, [*notes, *inspection.said, *again.said]


def trace_for_export(trace: Trace, *, keep_small: bool, force: bool) -> tuple[Trace, list[Diagnostic]]:
    """Mend a generated trace so that SimAI can run it, or refuse it. Return it with notes on what changed."""
    judged, findings = check_trace(trace, None, _EXPORT), Findings()
    assert judged.rules is not None
    mender = Mender(judged.rules, None, None, keep_small=keep_small)
    trace, changes = mender.mend(trace)
    for change in changes:
        findings.note("mended", f"for SimAI, {change.message}; {change.effect}", scope="simai")
    left = [found for found in check_trace(trace, None, _EXPORT).diagnostics if found.severity != "note"]
    if keep_small:
        left = [replace(found, severity="warning") if found.code == "small-collective" else found for found in left]
    return trace, [*findings.diagnostics(), *mender.notes, *_unless_forced(left, force)]


def cluster_for_export(cluster: Cluster, *, force: bool) -> list[Diagnostic]:
    """Refuse a cluster that SimAI could not load. Return what there is to say about one that it could."""
    found = check_cluster(replace(cluster, diagnostics=()), None, STOCK_RATES, _EXPORT)
    return [*cluster.diagnostics, *_unless_forced(list(found), force)]


def _unless_forced(diagnostics: list[Diagnostic], force: bool) -> list[Diagnostic]:
    errors = [found for found in diagnostics if found.severity == "error"]
    if errors and not force:
        raise SimfrontError(
            replace(found, help=f"{found.help}; or pass --force to write it anyway") for found in errors
        )
    return [replace(found, severity="warning") if found in errors else found for found in diagnostics]
