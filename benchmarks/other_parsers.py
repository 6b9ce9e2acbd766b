"""Give simfront's launch files to torchtitan's and DeepSpeed's own parsers, and compare what they read with the plan.

Usage: python benchmarks/other_parsers.py PYTHON [PLANS]

PYTHON is the interpreter of an environment of its own, which needs no GPU:

    python -m venv others && others/bin/pip install torchtitan==0.2.2 deepspeed==0.20.4 triton

The plans are PLANS (200) seeded random ones for each framework that simfront agrees to write. One that it writes with
the warning `would-not-launch` must be refused.
"""

import json
import random
import shlex
import subprocess
import sys
from pathlib import Path

import simfront as sf
from simfront.diagnostics import Findings
from simfront.formats.launch.outputs import deepspeed_config, launch_script
from simfront.inputs.jobs import resolve_job

SHARED = {
    "global_batch": [256, 384],
    "micro_batch": [1, 2],
    "zero": [0, 1, 2, 3, 3],
    "zero_group": [None, None, 4, 8],
    "recompute": [None, "per_op", "full"],
}
CHOICES = {
    "torchtitan": SHARED
    | {
        "model": ["llama3-8b", "llama3-405b", "qwen3-30b-a3b", "deepseek-v3"],
        **{name: [1, 1, 2, 4] for name in ("tp", "pp", "vpp", "cp", "ep")},
        "sequence_parallel": [True],
        "overlap_tp": [None, True],
        "etp": [None, 1],
        "dispatch": ["alltoall", "deepep"],
        "schedule": [None, "gpipe", "zero-bubble"],
        "precision": [None, "fp8"],
    },
    "deepspeed": SHARED
    | {
        "model": ["llama3-8b", "qwen2.5-7b"],
        "precision": [None, "fp16"],
        "grad_precision": [None, "fp32"],
        "overlap_dp": [None, True, False],
        "offload": [None, None, True],
        "bucket": [None, 10**8],
    },
}


def launch(job):
    """Return what a framework is given, and what it should make of that."""
    resolved = resolve_job(job, None)
    settings = resolved.settings
    expected = {"dp": settings.dp, "micro_batches": resolved.schedule.micro_batches}
    if job.software == "torchtitan":
        words = shlex.split("".join(launch_script(resolved, Findings())).replace("\\\n", ""), comments=True)
        given = words[words.index("$CONFIG_FILE") + 1 : -1]
        expected |= {"split": list(resolved.split)}
    else:
        given = json.loads("".join(deepspeed_config(resolved, findings := Findings())))
        expected |= {"zero": settings.zero, "precision": settings.precision, "offload": settings.offload}
        expected = "DeepSpeedConfigError" if findings.has("would-not-launch") else expected
    return {"job": repr(job), "given": given, "gpus": job.gpus, "layers": sum(resolved.split), "expected": expected}


def drawn(software, count):
    rng = random.Random(0)
    while count:
        values = {name: rng.choice(values) for name, values in CHOICES[software].items()}
        try:
            yield launch(sf.Job(gpus=128, gpu="H100", software=software, **values))
            count -= 1
        except sf.SimfrontError:  # The plan is not valid, or has a setting that the framework lacks.
            pass


def main(python, count="200"):
    launches = [each for software in CHOICES for each in drawn(software, int(count))]
    worker = Path(__file__).with_name("other_parsers_worker.py")
    done = subprocess.check_output([python, "-Wignore", worker], input=json.dumps(launches), text=True)
    readings = zip(launches, json.loads(done.splitlines()[-1]), strict=True)
    wrong = [f"{each['job']}: {read}, not {each['expected']}" for each, read in readings if read != each["expected"]]
    print(*wrong, f"{len(launches)} plans; the frameworks disagree on {len(wrong)}", sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if 1 < len(sys.argv) <= 3 else __doc__)
