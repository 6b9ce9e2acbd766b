"""Time the flow kernel and SimGrid on the same flows, counting the CPU time of the simulation alone, on one thread."""

import argparse
import json
import subprocess
import sys
from statistics import geometric_mean

import numpy as np
import peer
from engine_cases import CASES, QUICK_CASES, routed

TOLERANCE = 1e-6
# The simulators alternate, beyond the fewest rounds until SimGrid has used this much CPU time. The best times count.
ENOUGH_S, FEWEST_ROUNDS, MOST_ROUNDS = 1.0, 3, 9


def compare(name: str, flows, fewest_rounds: int) -> dict:
    """Run one case in both simulators, with SimGrid in its faster mode."""
    simgrid_runs = {mode: peer.in_simgrid(flows, mode) for mode in peer.MODES}
    mode = min(simgrid_runs, key=lambda mode: simgrid_runs[mode][1])
    ends_s, spent_s = peer.in_simfront(flows)
    simfront_s, simgrid_s = [spent_s], [simgrid_runs[mode][1]]
    while len(simgrid_s) < fewest_rounds or (len(simgrid_s) < MOST_ROUNDS and sum(simgrid_s) < ENOUGH_S):
        simgrid_s.append(peer.in_simgrid(flows, mode)[1])
        simfront_s.append(peer.in_simfront(flows)[1])
    return {
        "name": name,
        "flows": len(ends_s),
        "simfront_s": min(simfront_s),
        "simgrid_s": min(simgrid_s),
        "simgrid_mode": mode.lower(),
        "speedup": min(simgrid_s) / min(simfront_s),
        "max_relative_error": float(np.abs(ends_s / simgrid_runs[mode][0] - 1).max()),
    }


def build() -> None:
    try:
        for arguments in (("-S", peer.NATIVE, "-B", peer.PROGRAM.parent), ("--build", peer.PROGRAM.parent)):
            subprocess.run(["cmake", *arguments], check=True, stdout=sys.stderr)
    except (OSError, subprocess.CalledProcessError):
        sys.exit(f"error: cannot build the SimGrid replayer; {peer.HOW_TO_BUILD}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--quick", action="store_true", help="have fewer flows run at once, to end within 40 s")
    parser.add_argument("--seed", type=int, default=1, help="the seed of the random flows (default 1)")
    options = parser.parse_args()
    if not peer.PROGRAM.exists():
        build()
    table, cases = sys.stderr if options.json else sys.stdout, []
    print(f"{'case':14}{'flows':>7}{'simfront':>12}{'SimGrid':>12}{'mode':>6}{'ratio':>7}{'error':>8}", file=table)
    for name, make in (QUICK_CASES if options.quick else CASES).items():
        flows = routed(make(np.random.default_rng(options.seed)))
        cases.append(compare(name, flows, 1 if options.quick else FEWEST_ROUNDS))
        row = "{name:14}{flows:7}{simfront_s:10.4f} s{simgrid_s:10.4f} s{simgrid_mode:>6}{speedup:7.0f}"
        print((row + "{max_relative_error:8.0e}").format_map(cases[-1]), file=table, flush=True)
    mean = geometric_mean(case["speedup"] for case in cases)
    print(f"geometric mean of the ratios: {mean:.0f}", file=table)
    if options.json:
        print(json.dumps({"cases": cases, "geometric_mean_speedup": mean}, indent=2))
    if not all(case["max_relative_error"] <= TOLERANCE for case in cases):
        sys.exit(f"error: finish times differ by more than {TOLERANCE:g}")


if __name__ == "__main__":
    main()
