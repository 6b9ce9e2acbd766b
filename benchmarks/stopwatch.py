"""What a whole Python process costs, and the floor that it is held against. It needs Linux, for peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple


class Spent(NamedTuple):
    wall_s: float
    cpu_s: float  # with that of its children
    megabytes: float
    output: bytes


def measure(*arguments: str, **environment: str) -> Spent:
    start, command = time.perf_counter(), [sys.executable, *arguments]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | environment) as process,
    ):
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"failed: python {' '.join(arguments)}\n{errors.read().decode()}")
    return Spent(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, output)


def floor() -> Spent:
    return measure("-c", "import numba, pandas")
