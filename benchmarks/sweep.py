"""Time a search of Llama 3 70B's layouts against the floor, and a long sweep on one worker against two.

Usage: python benchmarks/sweep.py [search] [scaling]

The floor is the time that Python takes to import numba and pandas. CPU seconds are those of all processes, and tell
more than the clock on a busy machine. On one with more than two cores, start it with `taskset -c 0,1`.
"""

import json
import sys
from statistics import median

from stopwatch import floor, measure

JOB = "--model llama3-70b --gpus 1024 --global-batch 1024 --seq 8192 -n hpn-dual1024"
SEARCH = f"{JOB} --top 10"
LONG = f"{JOB} --tp 4,8 --pp 4,8 --vpp 1,2,5 --zero 1,2 --recompute full --seed 0,1,2,3"


def sweep(flags: str) -> tuple[float, float, dict]:
    wall_s, cpu_s, _, output = measure("-m", "simfront", "sweep", *flags.split(), "--json")
    return wall_s, cpu_s, json.loads(output)


def search() -> None:
    floors = [floor() for _ in range(3)]
    wall_s, cpu_s, table = sweep(SEARCH)
    floors += [floor() for _ in range(2)]
    floor_s, floor_cpu_s = (median(spent[at] for spent in floors) for at in (0, 1))
    counts = table["counts"]
    legal, large = counts["points"] - counts["invalid"], counts["out_of_memory"]
    print(
        f"search: {legal:,} legal layouts: {large:,} out of memory, "
        f"{counts['simulated']:,} simulated, {legal - large - counts['simulated']:,} pruned\n"
        f"  {wall_s / floor_s:.1f} floors ({wall_s:.1f} s against {floor_s:.2f} s); "
        f"in CPU time, {cpu_s / floor_cpu_s:.1f} ({cpu_s:.1f} s against {floor_cpu_s:.2f} s)"
    )


def scaling() -> None:
    (one_s, one_cpu_s, one), (two_s, two_cpu_s, two) = (sweep(f"{LONG} --workers {count}") for count in (1, 2))
    if one["rows"] != two["rows"]:
        sys.exit("the two tables differ")
    print(
        f"scaling: {two['counts']['simulated']} points simulated, to the same table\n"
        f"  two workers are {one_s / two_s:.2f} times as fast as one ({two_s:.1f} s against {one_s:.1f} s); "
        f"CPU time {two_cpu_s:.1f} s against {one_cpu_s:.1f} s"
    )


if __name__ == "__main__":
    parts = {"search": search, "scaling": scaling}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    measure("-m", "simfront", "run", "-w", "gpt7b.txt", "-n", "hpn32")  # so that the kernels are compiled
    for name in sys.argv[1:] or parts:
        parts[name]()
