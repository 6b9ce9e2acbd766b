"""How the time to generate a job depends on its GPUs and its micro-batches, as ratios from one run.

python benchmarks/generating.py
"""

from stopwatch import measure

ROUNDS = 9
PLANS = {
    "llama3-70b, tp 8, pp 4, vpp 5": ("model='llama3-70b', tp=8, pp=4, vpp=5, zero=1, sequence_parallel=True", 32),
    "mixtral-8x7b, pp 4, ep 8, dualpipe": ("model='mixtral-8x7b', pp=4, ep=8, schedule='dualpipe', gpu='B200'", 4),
}
# A fresh process each time, so that no cache serves a second call.
TIMED = """
import time, simfront as sf
sf.generate(sf.Job(model="gpt-7b", gpus=8, tp=8))
start = time.perf_counter()
sf.generate(sf.Job({plan}, gpus={gpus}, global_batch={batch})).to_dict()
print(time.perf_counter() - start)
"""


def seconds(programs: list[str]) -> list[float]:
    """Return each program's best time. They take turns, so that a slow spell of the machine falls on them all."""
    rounds = [[float(measure("-c", program).output) for program in programs] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


if __name__ == "__main__":
    for name, (plan, model_gpus) in PLANS.items():
        cases = (32, 8), (16384, 8), (32, 1024)
        programs = [TIMED.format(plan=plan, gpus=gpus, batch=batches * gpus // model_gpus) for gpus, batches in cases]
        base, wide, long = seconds(programs)
        print(f"{name}: {base * 1e3:.0f} ms; 16,384 GPUs {wide / base:.2f} and 1,024 batches {long / base:.2f} times")
