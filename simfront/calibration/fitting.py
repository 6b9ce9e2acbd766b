"""Fits a cluster's four constants to measured times.

Runs within a host set `nvlink_efficiency` and `base_latency`; then multi-host runs set `network_efficiency` and
`hop_latency`. Each constant is set so that the median error is zero at the sizes that it governs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from simfront.arrays import Bools, Floats
from simfront.cluster.model import Cluster
from simfront.cluster.spec import Calibration
from simfront.collectives.nccl.plan import NcclPlan
from simfront.collectives.nccl.tuning import Tuning
from simfront.diagnostics import Findings

_LARGEST_SIZES = 3
_SMALL_BYTES = 2**16
_ROUNDS, _HALVINGS, _DIGITS = 3, 18, 3
_NOTICEABLE = math.log(1.1)
# Healthy clusters of one kind differ by up to 10% at large sizes and twofold at small ones, and the model errs too.
USUAL_BANDWIDTH, USUAL_LATENCY = 0.15, 2.0
_NUDGE, _LEAST_EFFECT = 0.02, 0.25  # an efficiency that is 2% lower must add a quarter of that to the time
_RUN_TO_ADD = {False: "add a run with NCCL_ALGO=Ring, up to 4 GiB", True: "add a run with one GPU in each host"}
# Each constant's value for the fastest and for the slowest cluster.
_RANGES = {
    "nvlink_efficiency": (1.0, 1e-3),
    "base_latency": (1e-8, 1.0),
    "network_efficiency": (1.0, 1e-3),
    "hop_latency": (1e-8, 1.0),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Observed:
    """The measured times of one nccl-tests run, and the plans that predict them. Arrays have one entry per size."""

    plans: tuple[NcclPlan, ...]  # each size takes the fastest
    tuning: Tuning
    spans_hosts: bool
    sizes: Floats
    measured_s: Floats
    by_bandwidth: Bools  # whether bandwidth is expected to take more of the time than latency does

    @cached_property
    def large(self) -> Bools:
        """A mask of the sizes that measure bandwidth."""
        return np.asarray(self.by_bandwidth & (self.sizes >= np.unique(self.sizes)[-_LARGEST_SIZES:][0]))

    @cached_property
    def small(self) -> Bools:
        """A mask of the sizes that measure latency."""
        return ~self.by_bandwidth & (self.sizes <= _SMALL_BYTES)

    def times_s(self, measured: Calibration, wiring: str) -> Floats:
        tuning = self.tuning.calibrated(measured, wiring)
        return np.asarray(np.min([plan.retuned_s(self.sizes, tuning) for plan in self.plans], axis=0))


def fit_calibration(runs: Sequence[Observed], cluster: Cluster, findings: Findings) -> Calibration:
    """Return the cluster's calibration, with new values for the constants that the runs measure."""
    fitted, wiring = cluster.calibration, cluster.host.wiring
    for spans_hosts, keys in ((False, list(_RANGES)[:2]), (True, list(_RANGES)[2:])):
        own = [run for run in runs if run.spans_hosts == spans_hosts]
        rows_of = {keys[0]: [(run, run.large) for run in own], keys[1]: [(run, run.small) for run in own]}
        for key, sizes in zip(keys, ("large sizes", "sizes up to 64 KiB"), strict=True):
            if not any(rows.any() for _, rows in rows_of[key]):
                del rows_of[key]
                if cluster.hosts > 1 or not spans_hosts:
                    where = "over several hosts" if spans_hosts else "within one host"
                    findings.note("not-fitted", f"{key} was left as it is: no usable run has {sizes} {where}")
        if keys[0] in rows_of and not _is_bottleneck(keys[0], rows_of[keys[0]], fitted, wiring):
            if _median_log_error(rows_of[keys[0]], fitted, wiring) > math.log(1 - USUAL_BANDWIDTH):
                del rows_of[keys[0]]
                message = f"{keys[0]} was left as it is: something else limits the logs' largest sizes"
                findings.note("not-fitted", message, _RUN_TO_ADD[spans_hosts])
            else:
                message = (
                    f"the slow runs were put down to {keys[0]}, though a healthy cluster is not limited by it there"
                )
                findings.warning("doubtful-fit", message, _RUN_TO_ADD[spans_hosts])
        for done in range(1, _ROUNDS + 1):
            for key, rows in rows_of.items():
                value = _solve(key, rows, fitted, wiring)
                fitted = replace(fitted, **{key: getattr(cluster.calibration, key) if value is None else value})
                if value is None and done == _ROUNDS:
                    _report_unexplained(key, _median_log_error(rows, fitted, wiring), findings)
    return fitted


def _report_unexplained(key: str, error: float, findings: Findings) -> None:
    if key.endswith("latency") and _NOTICEABLE < error < math.log(USUAL_LATENCY):
        message = f"{key} was left as it is: small sizes took {1 - math.exp(-error):.0%} less time than expected"
        findings.note("not-fitted", f"{message}, which is more than it can take off")
    elif abs(error) > _NOTICEABLE:
        message = f"{key} was left as it is: no value that it can take explains the logs"
        findings.warning("not-fitted", message, "check the cluster's gpu, its rates and its NICs per host")


def _is_bottleneck(key: str, rows: list[tuple[Observed, Bools]], others: Calibration, wiring: str) -> bool:
    """Return whether the predicted times depend on this efficiency.

    If they do not, a fit would have to lower it a long way to explain even a small error.
    """
    tuning = rows[0][0].tuning.calibrated(others, wiring)
    inside = tuning.chip.nvlink_efficiency if wiring in ("switch", "mesh") else tuning.pcie_efficiency
    now = tuning.network_efficiency if key == "network_efficiency" else inside
    before, after = (
        _median_log_error(rows, replace(others, **{key: now * share}), wiring) for share in (1, 1 - _NUDGE)
    )
    return after - before > _NUDGE * _LEAST_EFFECT


def _median_log_error(rows: list[tuple[Observed, Bools]], measured: Calibration, wiring: str) -> float:
    ratios = [(run.times_s(measured, wiring) / run.measured_s)[kept] for run, kept in rows if kept.any()]
    return float(np.median(np.log(np.concatenate(ratios))))


def _solve(key: str, rows: list[tuple[Observed, Bools]], others: Calibration, wiring: str) -> float | None:
    """Find the constant's value by bisection, or return None if none fits. Times are monotonic over its range."""

    def too_slow(value: float) -> bool:
        return _median_log_error(rows, replace(others, **{key: value}), wiring) > 0

    fast, slow = _RANGES[key]
    if too_slow(fast) or not too_slow(slow):
        return None
    for _ in range(_HALVINGS):
        middle = math.sqrt(fast * slow)
        fast, slow = (fast, middle) if too_slow(middle) else (middle, slow)
    return float(f"{fast:.{_DIGITS}g}")
