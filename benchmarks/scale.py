"""Measure the wall time and peak memory of large runs, and compare them with their targets.

python benchmarks/scale.py [--workload FILE] [--rounds N]    the table in docs/design/performance.md
python benchmarks/scale.py --growth                          how time and memory grow, on every family
python benchmarks/scale.py -- run -w WORKLOAD -n CLUSTER     any one command

FILE is a long SimAI workload for `hpn32`; by default one of about 75,000 rows is generated. Targets are multiples of
the time to import numba and pandas, which is measured just before each run so that both see the same machine speed.
It needs Linux, for peak memory. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from math import inf, isqrt
from pathlib import Path
from statistics import median
from typing import NamedTuple

from shortcuts import FAMILIES
from stopwatch import import_time, measure
from sweep import SEARCHES

LLAMA = "run --model llama3-405b --tp 8 --pp 16 --vpp 4 --zero 1 --seq 8192"
EXPERTS = "run --layers 4 --hidden 4096 --heads 32 --seq 4096 --top-k 8 --expert-ffn 512"
FAULTS = "--fault gpu:5:slow=1.5 --fault port:4000.0:down"


class Cost(NamedTuple):
    """The medians of several runs of one command."""

    wall_s: float
    import_s: float
    cpu_import_times: float  # the same ratio for CPU time over all processes, which a busy machine changes less
    megabytes: float

    @property
    def import_times(self) -> float:
        return self.wall_s / self.import_s


def cost(arguments: list[str], rounds: int, **environment: str) -> Cost:
    pairs = [(import_time(), measure("-m", "simfront", *arguments, **environment)) for _ in range(rounds)]
    samples = [(run.wall_s, base.wall_s, run.cpu_s / base.cpu_s, run.megabytes) for base, run in pairs]
    return Cost(*map(median, zip(*samples, strict=True)))


def long_file(folder: str, batches: int) -> list[str]:
    path = str(Path(folder, f"{batches}.txt"))
    measure(*f"-m simfront generate --model gpt-7b --gpus 32 --tp 4 --global-batch {8 * batches} -o".split(), path)
    return ["run", "-w", path, "-n", "hpn32"]


def llama(gpus: int, more: str = "") -> list[str]:
    return f"{LLAMA} --global-batch {gpus // 8} -n hpn-dual{gpus} {more}".split()


def gpt(batches: int) -> list[str]:
    return f"run --model gpt-175b --tp 8 --pp 8 --global-batch {16 * batches} -n hpn-dual1024".split()


def experts(ep: int, family: str = "hpn-dual") -> list[str]:
    return f"{EXPERTS} --experts {ep} --ep {ep} -n {family}{ep}".split()


def simai_file(folder: str, header: str, rows: list[str], cluster: str) -> list[str]:
    path = Path(folder, f"{len(rows)} rows.txt")
    lines = [
        f"HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 8 ep: 1 vpp: 1 {header}",
        str(len(rows)),
        *rows,
    ]
    path.write_text("\n".join(lines) + "\n")
    return ["run", "-w", str(path), "-n", cluster]


def wide(folder: str, family: str = "spectrum", gpus: int = 16384) -> list[str]:
    """A pipeline of eight stages and eight micro-batches, with a gradient synchronisation."""
    rows = [f"grads -1 1 NONE 0 1 NONE 0 1 REDUCESCATTER {2**33} 100"]
    rows += ["layer -1 3000000 ALLREDUCE 100663296 3000000 ALLREDUCE 100663296 2000000 NONE 0 100"] * 8
    return simai_file(folder, f"pp: 8 ga: 8 all_gpus: {gpus} pp_comm: 12582912", rows, f"{family}{gpus}")


def all_sizes(folder: str, count: int) -> list[str]:
    """Rows of three collectives, no two of which have the same size."""
    row = "layer{} -1 100000 ALLREDUCE {} 200000 ALLGATHER {} 100000 REDUCESCATTER {} 100"
    rows = [row.format(at, *(2**20 + 4096 * (3 * at + phase) for phase in range(3))) for at in range(count)]
    return simai_file(folder, "pp: 1 ga: 1 all_gpus: 32", rows, "hpn32")


def table(workload: str | None, rounds: int, folder: str) -> bool:
    """Print the table, and return whether every target was met."""
    missed = []

    def row(name: str, measured: Cost, most_import_times: float = inf, most_megabytes: float = inf) -> Cost:
        limits = {f"{most_import_times:.3g} import times": most_import_times, f"{most_megabytes:,} MB": most_megabytes}
        target = ", ".join(text for text, limit in limits.items() if limit < inf)
        if measured.import_times > most_import_times or measured.megabytes > most_megabytes:
            missed.append(name)
            target += " (missed)"
        times = f"{measured.wall_s:.1f} | {measured.import_times:.1f} | {measured.cpu_import_times:.1f}"
        print(f"| {name} | {times} | {measured.megabytes:,.0f} | {target} |", flush=True)
        return measured

    rows = ["run", "-w", workload, "-n", "hpn32"] if workload else long_file(folder, 971)
    print("| Run | Seconds | Import times | CPU | MB | Target |\n|---|--:|--:|--:|--:|---|")
    first = row("a SimAI file of 75,000 rows, on `hpn32`", cost(rows, rounds), 2.5, 300)
    firsts = [cost(rows, 1, NUMBA_CACHE_DIR=str(Path(folder, f"cache {at}"))) for at in range(rounds)]
    row("the same, as the first run after install", Cost(*map(median, zip(*firsts, strict=True))), 10)
    row("750,000 rows", cost(long_file(folder, 9740), rounds))
    row("20,000 rows, with 60,000 different sizes", cost(all_sizes(folder, 20_000), rounds), 3)
    row("9 rows on `spectrum16384`, sprayed over three tiers", cost(wide(folder), rounds), 4, 500)
    row("Llama 3 405B on 1,920 GPUs", cost(llama(1920), rounds))
    row("on 15,360 GPUs", cost(llama(15360), rounds), 10, 1000)
    row("on 15,360 GPUs, with a straggler and a dead port", cost(llama(15360, FAULTS), rounds), 20)
    row("on 122,880 GPUs", cost(llama(122880), rounds), 6, 600)
    row("four layers with EP 2,048", cost(experts(2048), rounds), 4, 600)
    row("`run -w deepseek-v3`, on 2,048 GPUs", cost(["run", "-w", "deepseek-v3"], rounds), 2.5, 1000)
    row("`explain -w deepseek-v3`", cost(["explain", "-w", "deepseek-v3"], rounds), 8)
    few = row("GPT-175B on 1,024 GPUs, 64 micro-batches", cost(gpt(64), rounds))
    row("6,400 micro-batches", cost(gpt(6400), rounds), 1.2 * few.import_times)
    for flags, target in SEARCHES.items():
        row(f"a search of {flags.split()[1]}'s layouts", cost(["sweep", *flags.split()], rounds), target)
    print(f"\nThe import time was {first.import_s:.2f} s.")
    return not missed


def growth(folder: str) -> bool:
    """Print how CPU time and memory grow with the work, and return whether neither grows faster than it."""
    cases = [("rows", "hpn", 10, lambda size: all_sizes(folder, 2000 * size))]
    for family in FAMILIES:
        unit = 72 if family == "nvl" else 64
        # On fewer GPUs, ECMP families repeat the run rank by rank, so the smaller run would do the more work.
        cases.append(("GPUs", family, 10, lambda size, f=family, u=unit: wide(folder, f, 64 * u * size)))
        cases.append(
            ("pairs in an EP group", family, 16, lambda size, f=family, u=unit: experts(4 * u * isqrt(size), f))
        )
    print("| More of | Family | Work | CPU time | Memory |\n|---|---|--:|--:|--:|")
    worst = 0.0
    for what, family, factor, arguments in cases:
        measure("-m", "simfront", *arguments(1))  # compiles any kernel that only this family uses
        small, large = (measure("-m", "simfront", *arguments(size)) for size in (1, factor))
        time, memory = large.cpu_s / small.cpu_s, large.megabytes / small.megabytes
        worst = max(worst, time / factor, memory / factor)
        print(f"| {what} | {family} | {factor} | {time:.1f} | {memory:.1f} |", flush=True)
    return worst <= 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--workload")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("command", nargs="*")
    options = parser.parse_args()
    measure("-m", "simfront", *(options.command or gpt(8)))  # compiles the kernels
    if options.command:
        run = cost(options.command, options.rounds)
        print(f"{run.wall_s:.2f} s, which is {run.import_times:.1f} import times; {run.megabytes:.0f} MB")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            is_met = growth(scratch) if options.growth else table(options.workload, options.rounds, scratch)
        sys.exit(0 if is_met else 1)
