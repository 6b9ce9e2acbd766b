"""Time a warm `simfront` command against the floor: the time that Python takes to import numba and pandas.

Usage: python benchmarks/whole_process.py run -w WORKLOAD -n CLUSTER ...

The two alternate, so that both see the same machine. It needs Linux, for peak memory.
"""

import os
import subprocess
import sys
import time
from statistics import median

ROUNDS = 7


def measure(*arguments: str) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of one Python process."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: python {' '.join(arguments)}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def main(arguments: list[str]) -> None:
    command = ("-m", "simfront", *arguments)
    measure(*command)
    rounds = [(measure("-c", "import numba, pandas")[0], *measure(*command)) for _ in range(ROUNDS)]
    floor_s, run_s, megabytes = map(median, zip(*rounds, strict=True))
    print(f"{run_s / floor_s:.1f} floors ({run_s:.2f} s against {floor_s:.2f} s), {megabytes:.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
