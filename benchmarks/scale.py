"""Whole-process time and peak memory of large runs, against the floor: the time to import numba and pandas.

python benchmarks/scale.py [--workload FILE] [--rounds N]    the targets, and growth
python benchmarks/scale.py -- run -w WORKLOAD -n CLUSTER     any one command

FILE is the long SimAI workload for `hpn32`; by default one of about 75,000 rows is generated. Each run follows a floor,
so that both see the same machine. It needs Linux, for peak memory. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from stopwatch import floor, measure

LLAMA = "run --model llama3-405b --tp 8 --pp 16 --vpp 4 --zero 1 --seq 8192"
DEEPSEEK = "run --model deepseek-v3 --pp 16 --ep 64 --zero 1 --schedule dualpipe --global-batch 15360 --seq 4096"
FAULTS = "--fault gpu:5:slow=1.5 --fault port:4000.0:down"


class Cost(NamedTuple):
    floors: float
    megabytes: float
    floor_s: float


def cost(words: list[str], rounds: int, **environment: str) -> Cost:
    pairs = [(floor(), measure("-m", "simfront", *words, **environment)) for _ in range(rounds)]
    samples = [(before.wall_s, run.wall_s, run.megabytes) for before, run in pairs]
    floor_s, run_s, megabytes = map(median, zip(*samples, strict=True))
    return Cost(run_s / floor_s, megabytes, floor_s)


def long_file(folder: str, batches: int) -> list[str]:
    path = str(Path(folder, f"{batches}.txt"))
    measure(*f"-m simfront generate --model gpt-7b --gpus 32 --tp 4 --global-batch {8 * batches} -o".split(), path)
    return ["run", "-w", path, "-n", "hpn32"]


def llama(gpus: int, more: str = "") -> list[str]:
    return f"{LLAMA} --global-batch {gpus // 8} -n hpn-dual{gpus} {more}".split()


def gpt(batches: int) -> list[str]:
    return f"run --model gpt-175b --tp 8 --pp 8 --global-batch {16 * batches} -n hpn-dual1024".split()


def table(workload: str | None, rounds: int, folder: str) -> bool:
    missed = []

    def row(name: str, found: Cost, floors: float | None = None, megabytes: float | None = None) -> Cost:
        target = ", ".join([f"{floors or 0:.3g} floors"] * bool(floors) + [f"{megabytes or 0:,} MB"] * bool(megabytes))
        missed.append(found.floors > (floors or found.floors) or found.megabytes > (megabytes or found.megabytes))
        print(
            f"| {name} | {found.floors:.1f} | {found.megabytes:,.0f} | {target}{' (missed)' * missed[-1]} |", flush=True
        )
        return found

    rows = ["run", "-w", workload, "-n", "hpn32"] if workload else long_file(folder, 971)
    measure("-m", "simfront", *gpt(8))
    print("| Run | Floors | MB | Target |\n|---|--:|--:|---|")
    first = row("75,000 rows on `hpn32`", cost(rows, rounds), 2.5, 300)
    row("the same, first run after install", cost(rows, 1, NUMBA_CACHE_DIR=str(Path(folder, "cache"))), 40)
    row("750,000 rows", cost(long_file(folder, 9740), rounds))
    row("Llama 3 405B on 1,920 GPUs", cost(llama(1920), rounds))
    pod = row("on 15,360", cost(llama(15360), rounds), 10, 1000)
    row("on 15,360, with a slow GPU and a dead port", cost(llama(15360, FAULTS), rounds), 20)
    row("on 122,880", cost(llama(122880), 1), 10 * pod.floors, 6000)
    row("DeepSeek-V3 on 2,048 GPUs, DualPipe", cost([*DEEPSEEK.split(), "-n", "hpn-dual2048"], rounds), 10, 1000)
    few = row("GPT-175B on 1,024 GPUs, 64 micro-batches", cost(gpt(64), rounds))
    row("640 micro-batches", cost(gpt(640), rounds), 2 * few.floors)
    row("6,400 micro-batches", cost(gpt(6400), 1))
    print(f"\nA floor was {first.floor_s:.2f} s.")
    return not any(missed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--workload")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("command", nargs="*")
    options = parser.parse_args()
    if options.command:
        measure("-m", "simfront", *options.command)
        print("{:.1f} floors, {:.0f} MB; a floor was {:.2f} s".format(*cost(options.command, options.rounds)))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(0 if table(options.workload, options.rounds, scratch) else 1)
