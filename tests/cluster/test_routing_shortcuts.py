"""Merged links and routing in pieces, against routing every pair over every link."""

import random

import numpy as np
import pytest
from support import row, topology, workload

import simfront as sf
from simfront.cluster.routing.kernels import paths
from simfront.cluster.routing.router import Router, make_legs
from simfront.collectives import in_pieces
from simfront.collectives.base import Flows

THREE_TIERS = "hpn-dual64:hosts_per_segment=2,segments_per_pod=2,aggs_per_plane=4,cores_per_plane=2,routing=spray"


def assert_same_spray(cluster, usable=None):
    """Return how many entries the merged loads have, over those of the full ones."""
    router = Router(cluster, 0, usable)
    source, target = np.nonzero(~np.eye(cluster.gpus, dtype=bool))
    joined = router.measure(source, target)["length"] != paths.NO_PATH
    legs, first_leg = make_legs(source[joined], target[joined]), np.arange(joined.sum() + 1)
    share, other_legs = np.random.default_rng(0).uniform(1, 2, len(legs)), legs.copy()
    rest = {"group": first_leg[:-1], "share": share, "weight": share}
    full = Flows(loads=router.route(legs, first_leg, paths.SPRAY), **rest)
    loads = router.route_merged(other_legs, first_leg, paths.SPRAY)
    merged, links = Flows(loads=loads, stand_in=router.stand_in(paths.SPRAY), **rest), len(cluster.graph.link_rate)
    np.testing.assert_allclose(merged.link_bytes(1, links), full.link_bytes(1, links), rtol=1e-12)
    np.testing.assert_allclose(other_legs["latency"], legs["latency"], rtol=1e-12)
    return len(merged.loads.link) / max(len(full.loads.link), 1)


def test_a_few_links_stand_for_those_of_three_tiers():
    assert assert_same_spray(sf.load_cluster(THREE_TIERS)) < 0.4


@pytest.mark.parametrize("seed", range(4))
def test_dead_cables_set_switches_apart(seed):
    cluster = sf.load_cluster(THREE_TIERS)
    assert_same_spray(cluster, np.random.default_rng(seed).random(len(cluster.graph.ends)) > 0.004 * (1 + seed) ** 2)


@pytest.mark.parametrize("seed", range(30))
def test_merged_links_in_a_random_fabric(seed, save):
    """Four ToRs, under sets of switches that are wired alike, with unequal rates, parallel cables and stray ones."""
    rng, sets, nodes = random.Random(seed), [[4], [5], [6], [7]], 8
    for size in (rng.randint(1, 3) for _ in range(4)):
        sets.append(list(range(nodes, nodes := nodes + size)))
    links = [(gpu, 4 + gpu, 400) for gpu in range(4)]
    for _ in range(10):
        below, above, rate = rng.choice(sets), rng.choice(sets[4:]), rng.choice([100, 400])
        links += [(a, b, rate, "1us") for a in below for b in above if a != b]
    links += [(*rng.sample(range(4, nodes), 2), 100, "2us") for _ in range(seed % 3 == 0)]
    assert_same_spray(sf.load_cluster(save(topology(4, 1, 0, nodes - 4, links))))


def test_a_run_and_its_figures_count_every_link(run):
    text = workload(row("a", (1000, "ALLTOALL_EP", 2**24), weights=(0, "ALLREDUCE", 2**26)), gpus=64, ep=64)
    merged, full = (run(text, THREE_TIERS, "nccl", exact=exact) for exact in (False, True))
    assert [each._run.log.collectives[0].batch.whole.stand_in is None for each in (merged, full)] == [False, True]
    assert merged.iteration_time_s == pytest.approx(full.iteration_time_s)
    assert merged.bottleneck == pytest.approx(full.bottleneck)
    np.testing.assert_allclose(merged._run.utilization, full._run.utilization)
    for ours, theirs in zip(merged.figure("link_load").data, full.figure("link_load").data, strict=True):
        np.testing.assert_allclose(ours.y, theirs.y, atol=1e-6)


@pytest.mark.parametrize(
    ("cluster", "options"),
    [
        ("hpn-dual32:hosts_per_segment=2", {}),
        ("hpn-dual32:hosts_per_segment=2", {"profile": "ideal"}),
        ("hpn-dual32", {"faults": ["port:3.0:down", "port:12.1:down"]}),
        ("spectrum32:hosts_per_segment=2", {}),
        ("railonly32", {}),
        ("pcie32", {}),
    ],
)
@pytest.mark.parametrize("plan", [{"ep": 32}, {"ep": 16, "expert_skew": 0.5}])
def test_an_all_to_all_in_pieces_is_the_same_as_a_whole_one(monkeypatch, cluster, options, plan):
    job = sf.Job(layers=1, hidden=1024, heads=8, seq=1024, experts=32, top_k=2, expert_ffn=512, **plan)
    whole, tried = sf.run(job, cluster, draws=1, **options), []
    monkeypatch.setattr(in_pieces, "HOPS_AT_ONCE", 100)
    monkeypatch.setattr(in_pieces, "_columns", lambda *args, real=in_pieces._columns: tried.append(args) or real(*args))
    pieces = sf.run(job, cluster, draws=1, **options)
    assert tried
    assert pieces.iteration_time_s == pytest.approx(whole.iteration_time_s, rel=1e-12)
    assert pieces.diagnostics == whole.diagnostics
    np.testing.assert_allclose(pieces._run.utilization, whole._run.utilization)


@pytest.mark.parametrize("name", ["hpn-dual32:hosts_per_segment=2", "railonly32", "pcie32", "ascend32", *range(12)])
def test_one_pair_is_measured_for_all_its_twins(name, save):
    """The random clusters have cables between GPUs, and NVSwitches, that may join any hosts."""
    rng = random.Random(name)
    links = [(gpu, rng.randrange(12, 17), 100) for gpu in range(12)]
    links += [(*rng.sample(range(rng.choice([0, 14, 14]), 17), 2), 100) for _ in range(4)]
    cluster = sf.load_cluster(name if isinstance(name, str) else save(topology(12, 4, 2, 3, links)))
    source, target = np.tile(np.nonzero(~np.eye(cluster.gpus, dtype=bool)), 10)
    sampled, each = (Router(cluster, exact=exact).measure(source, target) for exact in (False, True))
    assert sampled.tolist() == each.tolist()


@pytest.mark.parametrize("ep", [16, 32])
def test_paths_that_are_balanced_in_turns_are_the_same(monkeypatch, ep):
    job = sf.Job(layers=1, hidden=1024, heads=8, seq=1024, experts=32, top_k=2, expert_ffn=512, ep=ep)
    cluster = "hpn-dual32:hosts_per_segment=1,aggs_per_plane=3,routing=balanced"
    at_once = sf.run(job, cluster, draws=1)
    monkeypatch.setattr("simfront.cluster.routing.router._BALANCED_AT_ONCE", 37)
    in_turns = sf.run(job, cluster, draws=1)
    assert in_turns.iteration_time_s == pytest.approx(at_once.iteration_time_s, rel=1e-12)
    np.testing.assert_allclose(in_turns._run.utilization, at_once._run.utilization)
