"""The `nccl` profile's algorithms, against closed forms and published runs; and the `collective` command."""

import csv
import io
import math
import random
import runpy
import sys
from collections import defaultdict
from functools import partial
from itertools import pairwise
from statistics import fmean

import numpy as np
import pytest
from support import NIC, NO_LATENCY, ROOT, errors, found, topology

import simfront as sf
from simfront.collectives.base import CollectiveRequest
from simfront.collectives.nccl.algorithms import ALGORITHMS
from simfront.collectives.nccl.pipelined import double_tree
from simfront.collectives.profiles import PROFILES
from simfront.collectives.routed import PatternRouter
from simfront.diagnostics import Findings
from simfront.engine.isolated import stopwatch
from simfront.ops import Group, Op

KIB, MIB, GIB = 2**10, 2**20, 2**30
HUGE = 2**50  # Latency is lost in its time.
LINE_RATE = "nvlink_efficiency=1,network_efficiency=1"


class Planned:
    def __init__(self, op, cluster, members, algorithm="auto", profile="nccl", shares=None, stepwise=False, dead=()):
        cluster = sf.load_cluster(cluster)
        self.graph = cluster.graph
        chosen = PROFILES[profile].restricted_to(algorithm) if profile == "nccl" else PROFILES[profile]
        usable = ~np.isin(np.arange(len(self.graph.ends)), dead) if len(dead) else None
        planner = chosen.planner(cluster, Findings(), seed=0, stepwise=stepwise, usable=usable)
        self.watch = partial(stopwatch, planner.capacity)
        self.plan = planner.plan(CollectiveRequest(Op(op), Group.DP, np.atleast_2d(members), 1, shares), self.watch)

    def option(self, size):
        (option,) = self.plan.options(size)
        return option.flows or self.plan.flows, option

    def time_s(self, size):
        return self.watch(*self.option(size))

    def moved(self, links, end="link_source"):
        """Per GPU: the bytes on some of its links, per byte of the buffer."""
        payload = self.option(GIB)[0].link_bytes(1, len(links))
        return np.bincount(getattr(self.graph, end)[links], payload[links], self.graph.nodes)[: self.graph.gpus]


def one(op, cluster, size, **options):
    return sf.collective(op, cluster, size, progress=False, **options).to_dict()["results"][0]


def test_the_first_tree_is_the_one_drawn_in_nccls_source():
    children, parents = double_tree(14)
    below = {0: [8], 8: [4, 12], 4: [2, 6], 12: [10, 13], 2: [1, 3], 6: [5, 7], 10: [9, 11]}
    assert dict(zip(children[0], parents[0], strict=True)) == {c: p for p, some in below.items() for c in some}


@pytest.mark.parametrize("nodes", [*range(2, 20), 127, 128, 1920])
def test_both_trees_are_shallow_and_binary_and_load_no_node_twice(nodes):
    children, parents = double_tree(nodes)
    for tree in range(2):
        up = dict(zip(children[tree], parents[tree], strict=True))
        reached = set(range(nodes))
        for _ in range(math.ceil(math.log2(nodes))):
            reached = {up.get(node, node) for node in reached}
        assert (len(up), len(reached)) == (nodes - 1, 1)
        assert np.bincount(parents[tree]).max() <= 2
    assert np.bincount(np.concatenate([children.ravel(), parents.ravel()])).max() <= 4


@pytest.mark.parametrize(
    ("op", "cluster", "algorithm", "inside", "outward"),
    [  # What the busiest GPU sends, per byte of the buffer.
        ("allreduce", "superpod32", "ring", 2 * 31 / 32 * 7 / 8, 2 * 31 / 32 / 8),
        ("allreduce", "superpod16", "tree", 2 * 7 / 8, 1 / 8),
        ("allreduce", "superpod64", "tree", 2 * 7 / 8, 2 / 8),
        ("allreduce", "superpod8", "tree", 2, 0),
        ("allreduce", "superpod8", "nvls", 9 / 8, 0),
        ("allgather", "superpod8", "nvls", 1 / 8, 0),
        ("reducescatter", "superpod8", "nvls", 1, 0),
        ("allreduce", "superpod16", "nvlstree", 9 / 8, 1 / 8),
        ("allreduce", "hpn-dual40", "nvlstree", 9 / 8, 2 / 8),
        ("allgather", "hpn11:gpus_per_host=1", "pat", 0, 10 / 11),
        ("reducescatter", "hpn16:gpus_per_host=1", "pat", 0, 15 / 16),
        ("allreduce", "ascend8", "mesh", 2 * 7 / 8, 0),
        ("allgather", "ascend32", "ring", 31 / 32 * 7 / 8, 31 / 32 / 8),
        ("allgather", "ascend32", "mesh", 7 / 8, 3 / 4 / 8),
    ],
)
def test_each_algorithm_sends_its_own_bytes(op, cluster, algorithm, inside, outward):
    planned = Planned(op, cluster, np.arange(sf.load_cluster(cluster).gpus), algorithm)
    nvlink = planned.graph.link_is_nvlink
    assert planned.option(GIB)[1].algorithm.startswith(f"{algorithm}/")
    assert (planned.moved(nvlink).max(), planned.moved(~nvlink).max()) == pytest.approx((inside, outward))


@pytest.mark.parametrize(
    ("op", "cluster", "options", "busbw"),
    [
        ("allreduce", "hpn32", {"algorithm": "ring/Simple"}, 8 * NIC),
        ("allreduce", "hpn32", {"algorithm": "ring/LL128"}, 8 * NIC * 120 / 128),
        ("allreduce", "hpn32", {"algorithm": "ring/LL", "stride": 8}, NIC / 2),
        ("allgather", "hpn32", {"stride": 2}, 4 * NIC),  # a NIC for each member
        ("allgather", "hpn32:nics_per_host=2,nic_rate=25G", {}, 2 * NIC / 4),
        ("allreduce", "hpn16", {"algorithm": "tree"}, 0.92 * 8 * NIC * 30 / 16),  # each host sends the buffer once
        ("allgather", "hpn128", {"stride": 8, "algorithm": "pat"}, 0.75 * NIC),
        ("allreduce", "ascend8", {}, 7 * 28e9),
        ("allreduce", "ascend8", {"ranks": 4}, 3 * 28e9),
        ("allreduce", "ascend8", {"ranks": 2}, 28e9),
        ("allreduce", "ascend8", {"algorithm": "ring"}, 7 * 28e9),
        ("allgather", "clos8:gpu=MI300X", {"members": [7, 2, 4]}, 2 * 64e9),
        ("broadcast", "ascend8", {"members": [5, 0, 2, 7]}, 3 * 28e9),
    ],
)
def test_large_sizes_reach_the_rate_of_the_links(op, cluster, options, busbw):
    cluster += ("," if ":" in cluster else ":") + LINE_RATE
    # Copies within a GPU take the rest.
    assert 0.95 * busbw < one(op, cluster, HUGE, **options)["busbw_bytes_per_s"] <= busbw


@pytest.mark.parametrize(
    ("op", "cluster", "options", "size", "algorithm"),
    [
        ("allreduce", "superpod8", {}, 4 * KIB, "ring/LL"),
        ("allreduce", "superpod8", {}, GIB, "nvls/Simple"),
        ("allreduce", "nvl64", {}, GIB, "nvls/Simple"),
        ("allgather", "nvl32", {}, MIB, "nvls/Simple"),
        ("allreduce", "superpod8", {"ranks": 2}, GIB, "ring/Simple"),
        ("allreduce", "hpn8", {}, 16 * GIB, "ring/Simple"),  # Ampere has no NVLS
        ("allreduce", "superpod16", {}, GIB, "nvlstree/Simple"),
        ("allreduce", "superpod512", {}, 4 * KIB, "tree/LL"),
        ("allreduce", "superpod512", {"stride": 8}, 16 * GIB, "ring/Simple"),
        ("allgather", "superpod1024", {"stride": 8}, MIB, "pat/Simple"),
        ("allreduce", "ascend16", {}, 64 * KIB, "mesh/LL"),
        ("allreduce", "clos8:gpu=MI300X", {}, KIB, "mesh/LL"),
        ("alltoall", "superpod16", {}, KIB, "direct/LL"),
    ],
)
def test_the_chosen_algorithm_depends_on_the_size_and_the_hosts(op, cluster, options, size, algorithm):
    assert one(op, cluster, size, **options)["algorithm"] == algorithm


CLUSTERS = [
    "hpn48:hosts_per_segment=2,aggs_per_plane=2",
    "hpn-dual48:hosts_per_segment=1,routing=balanced",
    "superpod48",
    "railonly48",
    "dcn48",
    "pcie48",
    "ascend48",
    "nvl144",
    "clos48:nics_per_host=4,nic_rate=100G,oversubscription=4",
    "pcie48:wiring=pairs",
]


def random_groups(rng):
    ranks = rng.choice([2, 3, 4, 6, 8, 16, 24])
    gpus = np.arange(48) if rng.random() < 0.6 else np.array(rng.sample(range(48), 48))
    return gpus.reshape(-1, ranks) if rng.random() < 0.6 else gpus.reshape(ranks, -1).T.copy()


@pytest.mark.parametrize("seed", range(60))
def test_the_chosen_algorithm_is_the_fastest_and_time_rises_with_size(seed):
    rng = random.Random(seed)
    case = rng.choice(["allreduce", *list(Op)[:5]]), CLUSTERS[seed % len(CLUSTERS)], random_groups(rng)
    sizes = sorted({1, *(int(2 ** rng.uniform(0, 36)) for _ in range(30))})
    auto = Planned(*case)
    times_s = [auto.time_s(size) for size in sizes]
    assert all(0 < a <= b * (1 + 1e-12) for a, b in pairwise([auto.plan.latency_s, *times_s]))
    assert times_s[0] == pytest.approx(auto.plan.latency_s, rel=0.02)
    for name in rng.sample(sorted(ALGORITHMS), 3):
        if name == "tree" and not auto.plan._choices[0].algorithm.groups.spans_hosts:
            continue  # In one host it runs only when asked for.
        forced = Planned(*case, name)
        assert all(
            forced.time_s(size) >= time_s * (1 - 1e-9) for size, time_s in list(zip(sizes, times_s, strict=True))[::6]
        )
    payload = auto.option(sizes[-1])[0].link_bytes(sizes[-1], len(auto.graph.link_rate))
    assert (payload <= auto.graph.link_rate * times_s[-1]).all()


@pytest.mark.parametrize("seed", range(30))
def test_the_lower_bound_on_link_time_never_exceeds_the_routed_time(seed):
    rng = random.Random(seed)
    planned = Planned(rng.choice(list(Op)[:5]), CLUSTERS[seed % len(CLUSTERS)], random_groups(rng))
    for choice in planned.plan._choices:
        flows = planned.plan._flows(choice)
        busiest = (flows.link_bytes(1, len(planned.graph.link_rate)) / planned.graph.link_rate).max()
        assert choice.least_busy.max() <= busiest * (1 + 1e-9)


@pytest.mark.parametrize("algorithm", ["ring", "tree", "nvlstree"])
def test_step_by_step_flows_take_as_long(algorithm):
    model, flows = (Planned("allreduce", "hpn-dual24", np.arange(24), algorithm, stepwise=on) for on in (False, True))
    assert len(flows.option(GIB)[0].share) > 5 * len(model.option(GIB)[0].share)
    assert flows.time_s(GIB) == pytest.approx(model.time_s(GIB), rel=0.02)


def test_only_what_is_chosen_is_routed(monkeypatch):
    routed, route = [], PatternRouter.route
    monkeypatch.setattr(
        PatternRouter, "route", lambda *args, **more: routed.append(args[1].algorithm) or route(*args, **more)
    )
    planned = Planned("allreduce", "superpod512", np.arange(512).reshape(-1, 8).T.copy())
    assert (planned.plan.latency_s > 0, routed) == (True, [])
    assert planned.option(8 * GIB)[0] is planned.option(16 * GIB)[0]
    assert routed == ["ring"]


@pytest.mark.parametrize("profile", ["nccl", "ideal"])
@pytest.mark.parametrize("op", ["allreduce", "allgather", "alltoall"])
def test_the_order_of_the_members_does_not_matter_under_one_switch(op, profile):
    shuffled = random.Random(0).sample(range(32), 32)
    in_order, other = (
        one(op, "hpn32:routing=spray", GIB, members=gpus, profile=profile) for gpus in (range(32), shuffled)
    )
    assert other["time_s"] == pytest.approx(in_order["time_s"], rel=1e-3)


@pytest.mark.parametrize("profile", PROFILES)
def test_a_broadcast_starts_at_the_first_member(profile):
    members = [10, 3, 9, 0, 20]
    planned = Planned("broadcast", "hpn32:gpus_per_host=1", members, profile=profile)
    received = planned.moved(np.ones(len(planned.graph.link_rate), bool), "link_target")
    assert received[members].tolist() == pytest.approx([0, 1, 1, 1, 1])
    for host in ("hpn8", "ascend8"):
        planned = Planned("broadcast", host, [5, 1, 7], profile=profile)
        received = planned.moved(planned.graph.link_is_nvlink, "link_target")
        assert received[[5, 1, 7]].tolist() == pytest.approx([0, 1, 1])


@pytest.mark.parametrize("profile", ["nccl", "ideal"])
def test_shares_follow_the_order_of_the_members(profile):
    members, shares = [5, 2, 7], np.array([[0.3, 0.5, 0.2], [0, 0, 0.1], [0, 0, 0]])
    planned = Planned("alltoall", f"hpn8:gpus_per_host=1,{LINE_RATE}", members, "tree", profile, shares)
    every = np.ones(len(planned.graph.link_rate), bool)
    assert planned.moved(every)[members].tolist() == pytest.approx([0.7, 0.1, 0])
    assert planned.moved(every, "link_target")[members].tolist() == pytest.approx([0, 0.5, 0.3])
    assert planned.time_s(HUGE) == pytest.approx(0.7 * HUGE / NIC, rel=0.03)


@pytest.mark.parametrize("profile", PROFILES)
def test_dead_cables_are_avoided(profile):
    cable = sf.load_cluster("hpn-dual16").nic_cables(0)[:1]
    healthy, cut = (Planned("allgather", "hpn-dual16", [0, 8], profile=profile, dead=dead) for dead in ((), cable))
    assert cut.option(GIB)[0].link_bytes(1, len(cut.graph.link_rate)).reshape(-1, 2)[cable].sum() == 0
    assert profile == "simai" or cut.time_s(HUGE) == pytest.approx(2 * healthy.time_s(HUGE), rel=0.1)


def test_a_ring_crosses_between_sockets_once_however_the_gpus_are_numbered(save):
    def time_s(sockets):
        cables = [[gpu, 4 + socket, "32GB/s", "0"] for gpu, socket in enumerate(sockets)] + [[4, 5, "8GB/s", "0"]]
        text = "version = 1\ngpus = 4\ngpus_per_host = 4\nnvlink_efficiency = 1\n"
        text += f'nodes = ["cpu", "cpu"]\ncables = {cables}'
        return one("allgather", save(text, "host.toml"), HUGE)["time_s"]

    assert [time_s([0, 0, 1, 1]), time_s([0, 1, 0, 1])] == pytest.approx([3 / 4 * HUGE / 8e9] * 2, rel=0.03)


def test_pxn_keeps_an_all_to_all_off_the_spine():
    planned = Planned("alltoall", "hpn32", np.arange(32))
    links = planned.option(GIB)[0].loads.link
    assert not any("agg" in planned.graph.link_name(link) for link in links)


def test_a_long_cable_adds_its_whole_latency(save):
    def time_s(delay):
        return one("allreduce", save(topology(2, 1, 0, 2, [(0, 2, 100), (1, 3, 100), (2, 3, 100, delay)])), GIB)[
            "time_s"
        ]

    assert time_s("10ms") - time_s("0ns") == pytest.approx(2 * 0.01)


def test_calibrated_latencies_apply_once_and_at_each_network_hop():
    def time_s(keys):
        return one("allreduce", f"hpn32:{NO_LATENCY},{keys}", 1, stride=8, algorithm="ring/LL")["time_s"]

    assert time_s("base_latency=1ms") - time_s("base_latency=0") == pytest.approx(1e-3)
    assert time_s("hop_latency=1ms") - time_s("hop_latency=0") == pytest.approx(6e-3, rel=1e-3)


def test_published_runs_are_predicted_from_their_descriptions(monkeypatch, capsys, save):
    folder = ROOT / "benchmarks"
    with (folder / "data/collectives.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["scored"] == "1"]
    keys = ["id", "system", "collective", "ranks", "nodes", "gpus_per_node", "bytes"]
    lines = [keys, *([row[key] for key in keys] for row in rows), ["lost", "nowhere", "all_reduce", "2", "1", "2", "8"]]
    points = save("\n".join(map(",".join, lines)))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "argv", ["predict.py", "collectives", str(points), str(folder / "data/systems.toml")])
    runpy.run_path(str(folder / "predict.py"), run_name="__main__")
    predicted = {row["id"]: row["time_us"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}
    assert predicted["lost"] == ""
    for least, beyond, limit in ((256 * MIB, math.inf, 0.10), (MIB, 256 * MIB, 0.20), (0, MIB, 0.35)):
        wrong = defaultdict(list)
        for row in rows:
            if least <= int(row["bytes"]) < beyond:
                wrong[row["system"]].append(abs(float(predicted[row["id"]]) / float(row["time_us"]) - 1))
        assert max(map(fmean, wrong.values())) < limit


@pytest.mark.parametrize(
    ("op", "cluster", "algorithm", "ran", "cause"),
    [
        ("allgather", "hpn16", "tree", "ring/", "at all"),
        ("allreduce", "hpn8", "nvls", "ring/", "Hopper"),
        ("allreduce", "superpod16", "NVLS", "nvlstree/", "one host"),
        ("allgather", "superpod16", "pat", "ring/", "one GPU in each host"),
        ("allreduce", "superpod8", "mesh", "nvls/", "wired to one another"),
        ("allgather", "nvl33", "nvls", "ring/", "32 GPUs in a host at most"),
        ("allreduce", "pcie8", "ring/ll128", "ring/Simple", "NVLink"),
        ("alltoall", "hpn16", "ring/LL", "direct/LL", "at all"),
    ],
)
def test_an_algorithm_that_cannot_run_falls_back_with_a_note(op, cluster, algorithm, ran, cause):
    timings = sf.collective(op, cluster, GIB, algorithm=algorithm)
    assert timings.results.algorithm[0].startswith(ran)
    assert cause in found(timings.diagnostics, "algorithm-fallback").message


def test_assumptions_are_noted():
    codes = [{note.code for note in sf.collective("allreduce", "ascend16", 1, ranks=n).diagnostics} for n in (12, 16)]
    assert codes[0] - codes[1] == {"ring-order"}
    assert "Ascend910B3" in found(sf.collective("allreduce", "ascend8", 1).diagnostics, "borrowed-constants").message
    assert (
        "hop_latency" in found(sf.collective("allreduce", "hpn16:hop_latency=9us", 1).diagnostics, "calibrated").message
    )
    for unused in ({"algorithm": "ring"}, {"gpus_per_thread": 2}, {"members": [0, 1], "ranks": 2}):
        assert found(sf.collective("allreduce", "hpn8", 1, profile="ideal", **unused).diagnostics, "no-effect")


def test_the_command_prints_nccl_tests_columns(cli):
    flags = ["collective", "all_reduce", "-n", f"hpn64:{NO_LATENCY}", "--ranks", 4, "--stride", 8, "--profile", "ideal"]
    flags += ["--bytes", "1GB", "--bytes", "0"]
    large, empty = cli(*flags, "--json").json["results"]
    assert (large["bytes"], large["algorithm"], empty["time_s"]) == (10**9, "ring", 0)
    assert [large[key] for key in ("time_s", "algbw_bytes_per_s", "busbw_bytes_per_s")] == pytest.approx(
        [1.5e9 / NIC, NIC / 1.5, NIC]
    )
    assert (large["bottleneck"]["tier"], large["bottleneck"]["utilization"]) == ("nic", pytest.approx(1))
    assert "120,000.0 8.33 12.50 ring gpu0->tor" in " ".join(cli(*flags).out.split())


def test_the_output_says_why_a_pair_is_slower(cli):
    near, far = (cli("collective", "allreduce", "-n", "pcie8", "--members", pair, "--json") for pair in ("0,1", "3,4"))
    near, far = near.json["results"], far.json["results"]
    assert far[-1]["time_s"] > 1.3 * near[-1]["time_s"]
    assert [row["bottleneck"]["limit"] for row in (far[0], far[-1])] == ["latency", "link"]
    assert "between CPU sockets" in cli("collective", "allreduce", "-n", "pcie8", "--members", "3-4").out


@pytest.mark.parametrize("algorithm", ["ring/LL128", "nvlstree", "tree"])
def test_the_reason_gives_the_bandwidth_that_is_reached(algorithm):
    row = one("allreduce", "hpn-dual32:nic=100G", HUGE, algorithm=algorithm)
    assert float(row["bottleneck"]["reason"].split()[-2]) == pytest.approx(row["busbw_bytes_per_s"] / 1e9, rel=0.01)


def test_a_large_job_gives_each_peer_too_few_channels_to_fill_a_nic():
    small, large = (one("sendrecv", f"superpod{gpus}", GIB) for gpus in (16, 80))
    assert (small["bottleneck"]["limit"], large["bottleneck"]["limit"]) == ("link", "channels")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["alreduce"], "bad-value", "did you mean allreduce"),
        (["allreduce", "--algorithm", "rng"], "unknown-algorithm", "did you mean ring"),
        (["allreduce", "--algorithm", "nvls/LL"], "unknown-algorithm", "nvls/Simple"),
        (["allreduce", "--algorithm", ""], "unknown-algorithm", "ring, tree"),
        (["allreduce", "--members", "3,16"], "bad-value", "0 to 15"),
        (["allreduce", "--members", "3,3"], "bad-value", "once"),
        (["allreduce", "--members", "4-1"], "bad-value", "3,4"),
        (["allreduce", "--members", ""], "bad-value", "3,4"),
        (["allreduce", "--ranks", "3", "--stride", "8"], "too-few-gpus", "at most 2 ranks"),
        (["allreduce", "--ranks", "0"], "bad-value", "from 1"),
        (["allreduce", "--stride", "0"], "bad-value", "from 1"),
        (["allreduce", "--bytes", "1.5"], "bad-value", "64MiB"),
        (["allreduce", "--bytes", "1e30"], "bad-value", "from 0"),
    ],
)
def test_bad_arguments_are_refused(cli, arguments, code, words):
    done = cli("collective", *arguments, "-n", "hpn16", "--json")
    (error,) = done.json["diagnostics"]
    assert (done.status, error["code"]) == (1, code)
    assert words in error["help"]


def test_bad_sizes_are_refused_and_extreme_ones_run():
    for sizes in ("1GiB", [], [1.5], -1):
        assert errors(sf.collective, "allreduce", "hpn8", sizes)
    assert sf.collective("allreduce", "hpn8", np.array([KIB]), members=[3]).times_s == [0]
    assert sf.collective("allreduce", "hpn8", 2**63).times_s[0] > 2**63 / 300e9


def test_the_manual_shows_the_real_output(cli):
    page = (ROOT / "docs/reference/collectives.md").read_text()
    command, shown = (page.split(f"```{language}\n")[1].split("```")[0] for language in ("sh", "text"))
    assert cli(*command.splitlines()[0].split()[1:]).out.startswith(shown)


def test_a_size_may_be_a_whole_float():
    assert sf.collective("allreduce", "hpn8", 1e9).times_s == sf.collective("allreduce", "hpn8", 10**9).times_s
