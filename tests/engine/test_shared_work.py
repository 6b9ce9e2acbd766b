"""Work that is done once for many stages, sizes or links, against doing it for each."""

import random

import numpy as np
import pytest
from support import row, workload
from support.random_runs import random_cluster

import simfront as sf
from simfront.cluster.routing.router import Loads
from simfront.collectives.base import CollectiveRequest
from simfront.collectives.profiles import NCCL
from simfront.diagnostics import Findings
from simfront.engine import algorithm_choice, preparation
from simfront.engine.backends.maxmin.folding import links_that_matter, only_links
from simfront.engine.backends.maxmin.network import MaxMinNetwork
from simfront.engine.isolated import time_in_isolation
from simfront.ops import Group, Op

TOKENS = ["ALLREDUCE", "ALLGATHER", "REDUCESCATTER", "ALLTOALL", "BROADCAST"]


def many_sizes(rng, gpus, tp):
    tokens = [rng.choice(TOKENS) for _ in range(3)]
    rows = [row(f"row{at}", *((1000, token, int(2 ** rng.uniform(8, 30))) for token in tokens)) for at in range(24)]
    return workload(*rows, gpus=gpus, tp=tp)


def assert_same_as_one_by_one(run, monkeypatch, *inputs, **options):
    """Return how many sizes were prepared as arrays, and how many of those were simulated."""
    sizes, simulated = [], []
    time, simulate = algorithm_choice.ManySizes.time, algorithm_choice.SplitFlows.run

    def counting(choice, *more):
        sizes.append(len(choice.collectives))
        with monkeypatch.context() as inside:
            inside.setattr(algorithm_choice.SplitFlows, "run", lambda *args: simulated.append(1) or simulate(*args))
            time(choice, *more)

    monkeypatch.setattr(algorithm_choice.ManySizes, "time", counting)
    together = run(*inputs, "nccl", draws=1, **options)
    monkeypatch.setattr(preparation, "_MANY_SIZES", np.inf)
    apart = run(*inputs, "nccl", draws=1, **options)
    assert together.iteration_time_s == pytest.approx(apart.iteration_time_s, rel=1e-9)
    for ours, theirs in zip(together._run.log.collectives, apart._run.log.collectives, strict=True):
        assert (ours.algorithm, ours.isolated_s) == (theirs.algorithm, pytest.approx(theirs.isolated_s, rel=1e-9))
        if theirs.traffic:
            assert ours.traffic.held_by == theirs.traffic.held_by
            np.testing.assert_allclose(ours.traffic.wire_bytes, theirs.traffic.wire_bytes, rtol=1e-12)
    return sum(sizes), len(simulated)


@pytest.mark.parametrize("seed", range(16))
def test_many_sizes_take_what_each_would(seed, run, monkeypatch):
    rng = random.Random(seed)
    text, faults = many_sizes(rng, 24, rng.choice([2, 3, 4, 12])), rng.choice([[], ["nic:3:rate=0.2"]])
    sizes, simulated = assert_same_as_one_by_one(run, monkeypatch, text, random_cluster(rng, 24), faults=faults)
    assert sizes > simulated


def test_sizes_whose_flows_wait_for_each_other_are_simulated(run, monkeypatch):
    text = workload(*(row(f"row{at}", (0, "ALLREDUCE", 2**20 * at)) for at in range(1, 21)), gpus=16, tp=16)
    assert assert_same_as_one_by_one(run, monkeypatch, text, "hpn16", flows=True, algorithm="ring") == (20, 20)


@pytest.mark.parametrize("op", list(Op)[:5])
@pytest.mark.parametrize(
    "name",
    [
        "hpn48:hosts_per_segment=2,aggs_per_plane=2,link_latency=5us",
        "hpn-dual48:hosts_per_segment=3,routing=balanced",
        "clos48:nics_per_host=4,oversubscription=4",
        "pcie48",
        "ascend48",
    ],
)
def test_groups_on_other_hosts_take_what_a_new_planner_says(name, op):
    """Some pairs of hosts are in one segment, and some are not."""
    cluster, sizes = sf.load_cluster(name), [2**10, 2**20, 2**30]
    shared, *fresh = (NCCL.planner(cluster, Findings(), seed=0, stepwise=False) for _ in range(8))
    for planner, first in zip(fresh, (16, 0, 8, 24, 4, 12, 32), strict=True):
        request = CollectiveRequest(op, Group.DP, first + np.arange(16).reshape(8, 2).T, 1)
        assert list(time_in_isolation(shared, request, sizes)) == list(time_in_isolation(planner, request, sizes))


@pytest.mark.parametrize("seed", range(40))
def test_links_that_flows_at_their_ceilings_cannot_fill_change_nothing(seed):
    rng, capacity = np.random.default_rng(seed), np.linspace(1, 2, 60)
    batches, amounts = [], rng.uniform(1, 2, (3, 8))
    shortest_s = rng.choice([0, 2, 6], 3) if seed % 4 else np.full(3, 6)
    for _ in amounts:
        link = np.concatenate([rng.choice(60, 5, replace=False) for _ in range(8)])
        batches.append(Loads(np.arange(0, 41, 5), link, rng.choice([0.5, 1.0], 40)))
    ceilings = [each / time_s if time_s else np.inf for each, time_s in zip(amounts, shortest_s, strict=True)]
    kept = links_that_matter(batches, ceilings, capacity)

    def ends_s(all_loads):
        network = MaxMinNetwork(capacity)
        for at, loads in enumerate(all_loads):
            network.start(network.add(*loads, np.ones(8)), 0.0, amounts[at], np.full(8, at / 2), shortest_s[at])
        while network.advance(np.inf):
            pass
        return [network.times_s(at)[1] for at in range(3)]

    np.testing.assert_allclose(ends_s([only_links(loads, kept) for loads in batches]), ends_s(batches), rtol=1e-9)
    if shortest_s.min() == 6:
        assert kept.sum() < links_that_matter(batches, [np.inf] * 3, capacity).sum()
