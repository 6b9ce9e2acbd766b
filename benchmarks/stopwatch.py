"""Measures the time and peak memory of a whole Python process. It needs Linux, for peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple


class Measurement(NamedTuple):
    wall_s: float
    cpu_s: float  # including its child processes
    megabytes: float
    output: bytes


def measure(*arguments: str, **environment: str) -> Measurement:
    start, command = time.perf_counter(), [sys.executable, *arguments]
    environment["PYTHONDONTWRITEBYTECODE"] = ""  # An installed package has its bytecode, as numba and pandas do.
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | environment) as process,
    ):
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"failed: python {' '.join(arguments)}\n{errors.read().decode()}")
    wall_s = time.perf_counter() - start
    return Measurement(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, output)


def import_time() -> Measurement:
    """Measure importing numba and pandas, which is the unit for comparing machines of different speeds."""
    return measure("-c", "import numba, pandas")
