"""What one LLM training iteration costs on a given cluster.

The names in `__all__` are the public interface. Submodules are internal and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from simfront.api.calibrate import calibrate
    from simfront.api.check import check
    from simfront.api.collective import collective
    from simfront.api.generate import generate
    from simfront.api.run import run
    from simfront.checks.report import CheckReport
    from simfront.cluster.model import Cluster
    from simfront.diagnostics import Diagnostic, SimfrontError
    from simfront.inputs.clusters import load_cluster
    from simfront.inputs.jobs import load_job
    from simfront.report.calibration import CalibrationReport
    from simfront.report.explanation import Explanation
    from simfront.report.job import JobReport
    from simfront.report.result import Result
    from simfront.report.timings import Timings
    from simfront.search.sweep import sweep
    from simfront.search.table import SweepTable
    from simfront.workload.job import Job

__version__ = "0.1.0"
__all__ = [
    "CalibrationReport",
    "CheckReport",
    "Cluster",
    "Diagnostic",
    "Explanation",
    "Job",
    "JobReport",
    "Result",
    "SimfrontError",
    "SweepTable",
    "Timings",
    "calibrate",
    "check",
    "collective",
    "generate",
    "load_cluster",
    "load_job",
    "run",
    "sweep",
]

# Loaded on first use, so that `simfront --help` does not pay for numba.
_HOMES = {
    "CalibrationReport": "report.calibration",
    "CheckReport": "checks.report",
    "Cluster": "cluster.model",
    "Diagnostic": "diagnostics",
    "Explanation": "report.explanation",
    "Job": "workload.job",
    "JobReport": "report.job",
    "Result": "report.result",
    "SimfrontError": "diagnostics",
    "SweepTable": "search.table",
    "Timings": "report.timings",
    "calibrate": "api.calibrate",
    "check": "api.check",
    "collective": "api.collective",
    "generate": "api.generate",
    "load_cluster": "inputs.clusters",
    "load_job": "inputs.jobs",
    "run": "api.run",
    "sweep": "search.sweep",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'simfront' has no attribute {name!r}")
    return getattr(import_module(f"simfront.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
