"""Prepares the collectives of a task graph."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from simfront.arrays import Ints
from simfront.engine.prepared import CollectiveSpec, Communicator, PreparedCollective
from simfront.engine.runtime import Runtime
from simfront.ops import Op
from simfront.workload.traces.graph import GraphCall, TaskGraph


def prepare_calls(graph: TaskGraph, gpus: Ints, runtime: Runtime) -> list[PreparedCollective]:
    """Return the prepared collective of each call. Calls that are alike share one."""
    counts, communicators, specs = Counter(graph.calls), dict[Hashable, Communicator](), []
    pipelines = _pipelines(graph)
    for call, count in counts.items():
        key = call.members, call.queue, call.category, call.op is Op.SENDRECV
        if key not in communicators:
            ranks = _like_groups(call, graph)
            communicators[key] = Communicator(
                members=gpus[ranks],
                ranks=ranks,
                category=call.category,
                sync_groups=[np.arange(len(ranks))],
                parent=gpus[sorted(pipelines[call.members[0]])] if call.op is Op.SENDRECV else None,
            )
        spec, mean = CollectiveSpec(call.name, call.op, communicators[key], call.size_bytes), count / graph.step_count
        specs.append(replace(spec, calls=max(round(mean), 1), uneven_calls=None if mean.is_integer() else mean))
    prepared = dict(zip(counts, runtime.prepare_all(specs, closed=True), strict=True))
    return [prepared[call][0] for call in graph.calls]


def _pipelines(graph: TaskGraph) -> dict[int, set[int]]:
    """Return, for each rank that sends or receives, all the ranks that such transfers join it to."""
    joined: dict[int, set[int]] = {}
    for pair in {call.members for call in graph.calls if call.op is Op.SENDRECV}:
        ranks = set(pair).union(*(joined.get(rank, ()) for rank in pair))
        joined |= dict.fromkeys(ranks, ranks)
    return joined


def _like_groups(call: GraphCall, graph: TaskGraph) -> Ints:
    """Return a call's group and, if one rank stands for all, the groups of the same pattern that run beside it."""
    members = np.array(call.members)
    strides = set(np.diff(members).tolist())
    if len(graph.traced) > 1 or call.op is Op.SENDRECV or len(strides) != 1 or (stride := strides.pop()) < 1:
        return members[None, :]
    if graph.world_size % (stride * len(members)):
        return members[None, :]
    groups = np.arange(graph.world_size).reshape(-1, len(members), stride).transpose(0, 2, 1).reshape(-1, len(members))
    return groups if (groups == members).all(axis=1).any() else members[None, :]
