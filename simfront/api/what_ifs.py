"""Changes to a run that might shorten it. Each is one that the user can make, as its advice says."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from simfront.api.request import Request
from simfront.cluster.graph import AGGREGATION, CORE, TOR
from simfront.cluster.model import Cluster
from simfront.diagnostics import SimfrontError
from simfront.inputs.clusters import with_keys
from simfront.phrases import plural
from simfront.report.result import Result
from simfront.workload.job import Job, as_flags, overridden
from simfront.workload.layout import Group

_WORTH_TRYING = 0.005  # of the iteration
_MOST_FAULTS = 8
_FULL_PIPELINE = 4  # micro-batches a stage; with fewer, the bubble is over a fifth of the iteration


class Subject(NamedTuple):
    """The job to explain, which is one of a request's."""

    request: Request
    job: int
    cluster: Cluster
    plan: Job | None  # with its defaults filled in


class Trial(NamedTuple):
    change: str
    advice: str
    request: Request


class WhatIf(NamedTuple):
    """Of several `trials`, the first that runs and fits in memory counts."""

    trials: list[Trial]
    cause: str = ""  # if it mends something that is amiss: a stable word for that
    symptom: str = ""  # and a phrase


def what_ifs(subject: Subject, result: Result) -> Iterator[WhatIf]:
    yield from _without_faults(subject)
    yield from _placed_better(subject, result)
    yield from _on_a_better_fabric(subject, result)
    if result.profile != "simai":  # which knows no pipeline and no overlap
        yield from _planned_better(subject, result)


def _without_faults(subject: Subject) -> Iterator[WhatIf]:
    faults = subject.request.faults
    for some in [faults] if len(faults) > _MOST_FAULTS else [(fault,) for fault in faults]:
        request = replace(subject.request, faults=tuple(fault for fault in faults if fault not in some))
        named, slow = ", ".join(some), all(":slow" in fault for fault in some)
        trial = Trial(f"repair {named}", f"leave out --fault {named}", request)
        yield WhatIf([trial], "slow_gpu" if slow else "fault", f"{'a slow GPU' if slow else 'a fault'} ({named})")


def _placed_better(subject: Subject, result: Result) -> Iterator[WhatIf]:
    request, job = subject.request, subject.job
    placements = list(request.placement or ())
    if placements[job] != "packed":
        sized = _with(subject, {} if subject.plan is None else {"gpus": result.gpus}).request
        packed = replace(sized, placement=["packed" if at == job else text for at, text in enumerate(placements)])
        trial = Trial("place the ranks on neighbouring hosts", "--placement packed", packed)
        yield WhatIf([trial], "placement", f"its placement ({placements[job]})")
    if len(placements) > 1:
        own = f"gpus:{','.join(map(str, result._run.record.gpus.tolist()))}"
        alone = replace(request, workloads=request.workloads[job : job + 1], placement=[own])
        trial = Trial("have the fabric to itself", "leave out the other jobs", alone)
        yield WhatIf([trial], "other_jobs", "the other jobs on the fabric")


def _on_a_better_fabric(subject: Subject, result: Result) -> Iterator[WhatIf]:
    cluster, graph = subject.cluster, subject.cluster.graph
    tier, rate = graph.link_tier[::2], graph.rate_bytes_per_s
    used = set(graph.link_tier[result._run.outcome.link_bytes > 0].tolist())
    for switches, above, key, name in (
        (TOR, AGGREGATION, "oversubscription", "ToR"),
        (AGGREGATION, CORE, "core_oversubscription", "aggregation"),
    ):
        if above in used and (ratio := graph.oversubscription(switches) or 0) > 1.001:
            trials = _rewired(
                subject, f"remove the {name} switches' oversubscription", {key: "1"}, tier == above, ratio
            )
            yield WhatIf(trials, "oversubscription", f"the {ratio:.3g}:1 oversubscription above the {name} switches")
    if (
        cluster.routing == "ecmp"
        and result.profile == "nccl"
        and any(note.code == "hashed-paths" for note in result.diagnostics)
    ):
        for routing, change in (("balanced", "choose paths by their load"), ("spray", "spray packets over all paths")):
            yield WhatIf(
                _rewired(subject, change, {"routing": routing}), "collisions", "flows that the hash puts on one link"
            )
    if TOR in used:
        keys = {"nic": _gigabits(2 * rate[tier == TOR].sum() / cluster.gpus)}
        if cluster.recipe and "oversubscription" in dict(cluster.recipe.texts):  # The uplinks are to stay as they are.
            keys["oversubscription"] = f"{2 * (graph.oversubscription(TOR) or 1):.9g}"
        yield WhatIf(_rewired(subject, "double the NICs' rate", keys, tier == TOR, 2))
    inside = graph.link_is_nvlink[::2]
    if used & set(tier[inside].tolist()):
        keys = {"nvlink": _gigabits(2 * rate[inside & (graph.ends == 0).any(axis=1)].sum())}
        yield WhatIf(_rewired(subject, "double NVLink's rate", keys, inside, 2))


def _gigabits(bytes_per_s: float) -> str:
    return f"{bytes_per_s * 8e-9:.9g}G"


def _rewired(
    subject: Subject, change: str, keys: Mapping[str, str], cables: Any = False, factor: float = 1
) -> list[Trial]:
    """Change a cluster's keys or, where it lists its cables and has none, the rate of some cables."""
    cluster = subject.cluster
    if cluster.recipe is None:
        graph = replace(cluster.graph, rate_bytes_per_s=cluster.graph.rate_bytes_per_s * np.where(cables, factor, 1))
        changed = replace(cluster, graph=graph, routing=keys.get("routing", cluster.routing))
        advice = (
            f"multiply those cables' rates by {factor:.3g}"
            if factor != 1
            else f'routing = "{changed.routing}" in a cluster file'
        )
    else:
        try:
            changed = with_keys(cluster, keys)
        except SimfrontError:
            return []
        settings = ", ".join(f'{key} = "{text}"' for key, text in keys.items())
        advice = f"-n {changed.name}" if cluster.file is None else f"{settings} in {cluster.file}"
    return [Trial(change, advice, replace(subject.request, cluster=changed))]


def _planned_better(subject: Subject, result: Result) -> Iterator[WhatIf]:
    layout, schedule = result._run.program.layout, result._run.program.schedule
    matters = {
        cause for cause, time_s in result.breakdown_s.items() if time_s > _WORTH_TRYING * result.iteration_time_s
    }
    batches, bubble = schedule.micro_batches, ("", "")
    if batches * schedule.parts < _FULL_PIPELINE * layout.pp**2:
        bubble = "micro_batches", f"too few micro-batches ({batches} for {plural(layout.pp, 'stage')})"
    if subject.plan is None:
        if "bubble" in matters and layout.pp > 1:
            request = replace(subject.request, vpp=2 * schedule.chunks)
            yield WhatIf([Trial("interleave twice as many chunks", f"--vpp {request.vpp}", request)], *bubble)
        return

    job = subject.plan

    def changed(change: str, *options: dict[str, Any]) -> list[Trial]:
        return [_with(subject, values)._replace(change=change) for values in options]

    per_host = subject.cluster.gpus_per_host
    if "tp" in matters and len(set((layout.first_group(Group.TP) // per_host).tolist())) > 1:
        tp = int(np.gcd(job.tp, per_host))
        options: list[dict[str, Any]] = [{"tp": tp}, {"tp": tp, "pp": job.pp * job.tp // tp}, {"tp": tp, "zero": 1}]
        trials = changed("keep each TP group in one host", *(options if tp < job.tp else [{"order": "tp-cp-ep-dp-pp"}]))
        yield WhatIf(
            trials, "tp_across_hosts", f"tensor parallelism across hosts (tp {job.tp}, {per_host} GPUs a host)"
        )
    elif "tp" in matters and job.tp % 2 == 0:
        yield WhatIf(changed("halve the TP groups", {"tp": job.tp // 2}))
    if "tp" in matters and not job.overlap_tp:
        yield WhatIf(changed("overlap TP collectives", {"sequence_parallel": True, "overlap_tp": True}))
    if job.phase == "train" and "dp" in matters and not job.overlap_dp:
        yield WhatIf(changed("overlap DP collectives", {"overlap_dp": True}))
    if "ep" in matters and not job.overlap_ep:
        yield WhatIf(changed("overlap the all-to-all", {"overlap_ep": True}))
    if "ep" in matters and job.dispatch == "alltoall":
        yield WhatIf(changed("send a token once to each host", {"dispatch": "deepep"}))
    if job.recompute != "none":
        yield WhatIf(changed("recompute nothing", {"recompute": "none"}))
    if "bubble" in matters and job.pp > 1:
        yield WhatIf(changed("interleave twice as many chunks", {"vpp": 2 * job.vpp}), *bubble)
        if job.phase == "train" and job.schedule in ("gpipe", "1f1b"):
            yield WhatIf(changed("put off the weight gradients", {"schedule": "zero-bubble"}), *bubble)
        if job.micro_batch % 2 == 0:
            yield WhatIf(changed("halve the micro-batch", {"micro_batch": job.micro_batch // 2}), *bubble)
        yield WhatIf(changed("double the global batch", {"global_batch": 2 * (job.global_batch or 1)}), *bubble)


def _with(subject: Subject, values: dict[str, Any]) -> Trial:
    """Change the job's settings. The batch stays as it was, though its default would follow some of them."""
    workloads, request = list(subject.request.workloads), subject.request
    if isinstance(job := workloads[subject.job], Job) and subject.plan:
        if job.global_batch is None and values.keys() & {"tp", "pp", "micro_batch"}:
            values = values | {"global_batch": subject.plan.global_batch}
        workloads[subject.job] = overridden(job, values)
    vpp = None if "vpp" in values else request.vpp
    return Trial("", as_flags(values), replace(request, workloads=tuple(workloads), vpp=vpp))
