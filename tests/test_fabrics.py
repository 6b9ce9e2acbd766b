from collections import Counter

import networkx as nx
import pytest
from support import NIC, NO_LATENCY, ROOT, errors, found, row, workload

import simfront as sf

STORED = ROOT / "tests/stored"


def kinds(cluster):
    return Counter(kind for _, kind in cluster.to_networkx().nodes(data="kind"))


def test_two_small_segments_in_two_planes():
    cluster = sf.load_cluster("hpn-dual16:gpus_per_host=2,hosts_per_segment=4,aggs_per_plane=2")
    graph = cluster.to_networkx()
    assert kinds(cluster) == {"gpu": 16, "nvswitch": 8, "tor": 8, "agg": 4}
    assert graph.number_of_edges() == 16 + 32 + 16
    for tor in (node for node, kind in graph.nodes(data="kind") if kind == "tor"):
        gpus = [node for node in graph[tor] if node < 16]
        assert len(gpus) == 4
        assert len({(gpu // 8, gpu % 2) for gpu in gpus}) == 1  # one segment, one rail
    assert [len(plane) for plane in nx.connected_components(graph.subgraph(range(24, 36)))] == [6, 6]


def test_one_pod_has_the_papers_figures():
    cluster = sf.load_cluster("hpn-dual15360")
    assert kinds(cluster) == {"gpu": 15360, "nvswitch": 1920, "tor": 240, "agg": 120}
    summary = cluster.to_dict()
    assert (summary["hosts"], summary["switches"], summary["links"]) == (1920, 360, 3 * 15360 + 240 * 60)
    assert summary["oversubscription"] == pytest.approx(1.067, abs=1e-3)
    assert summary["core_oversubscription"] is None


def test_pods_meet_in_a_core_per_plane_at_15_to_1():
    cluster = sf.load_cluster("hpn-dual30720")
    graph = cluster.to_networkx()
    assert cluster.to_dict()["core_oversubscription"] == pytest.approx(15)
    assert nx.number_connected_components(graph.subgraph(range(30720 + 3840, len(graph)))) == 2
    assert nx.shortest_path_length(graph, 0, 15360) == 6


def test_larger_hpn_adds_segments_under_the_same_switches():
    assert kinds(sf.load_cluster("hpn3072")) == {"gpu": 3072, "nvswitch": 384, "tor": 24, "agg": 60}


@pytest.mark.parametrize(("name", "hosts"), [("hpn1", 1), ("hpn4", 1), ("hpn12", 2), ("HPN-Dual1032", 129)])
def test_any_size_is_connected(name, hosts):
    cluster = sf.load_cluster(name)
    assert cluster.hosts == hosts
    assert nx.is_connected(cluster.to_networkx())


@pytest.mark.parametrize("ratio", [1, 2, 3.5])
def test_oversubscription_divides_the_rate_between_segments(run, ratio):
    cluster = sf.load_cluster(f"hpn64:hosts_per_segment=4,oversubscription={ratio},{NO_LATENCY}")
    assert cluster.to_dict()["oversubscription"] == pytest.approx(ratio)
    # Two stages, a segment each: every GPU sends across, and then back.
    text = workload(row(forward=(2, "NONE", 0)), gpus=64, tp=8, pp=2, pp_comm=10**9)
    assert run(text, cluster).iteration_time_s == pytest.approx(2 * ratio * 1e9 / NIC)


def test_nvlink_follows_the_accelerator_unless_given():
    def nvlink(name):
        return sf.load_cluster(name).to_dict()["tiers"][0]["rate_bytes_per_s"]

    assert [nvlink(name) for name in ("hpn8", "hpn8:gpu=h100", "hpn8:gpu=H100,nvlink=360GB/s")] == [
        3e11,
        4.5e11,
        3.6e11,
    ]


@pytest.mark.parametrize("name", ["hpn32", "hpn-dual48:hosts_per_segment=2,segments_per_pod=2,oversubscription=3"])
def test_export_reads_back_as_the_same_graph(cli, name):
    assert cli("topo", "export", name, "-o", "out.topo", "--force").status == 0
    before, after = (sf.load_cluster(source).to_networkx() for source in (name, "out.topo"))
    assert list(after.nodes(data=True)) == list(before.nodes(data=True))
    assert list(after.edges(data=True)) == list(before.edges(data=True))


def test_version_1_cluster_file_opens():
    summary = sf.load_cluster(STORED / "cluster-v1.toml").to_dict()
    assert (summary["gpus"], summary["gpu"], summary["routing"], summary["oversubscription"]) == (
        64,
        "H100",
        "spray",
        2,
    )


def test_a_cluster_file_reports_every_fault_by_line(save):
    path = save('version = 2\nfamily = "hpm"\n\nnic = 400\ngpus_per_hots = 4\n', "c.toml")
    faults = errors(sf.load_cluster, path)
    assert [(fault.code, fault.lines) for fault in faults] == [
        ("bad-version", (1,)),
        ("unknown-family", (2,)),
        ("bad-value", (4,)),
        ("unknown-key", (5,)),
    ]
    assert "gpus_per_host" in found(faults, "unknown-key").help
    assert errors(sf.load_cluster, save("version = 1\nnic = 400G\n", "d.toml"))[0].lines == (2,)


@pytest.mark.parametrize(
    ("name", "code", "remedy"),
    [
        ("hnp32", "not-found", "hpn32"),
        ("hpn_dual64", "not-found", "hpn-dual64"),
        ("hpn32:nvlnk=1G", "unknown-key", "nvlink"),
        ("hpn32:gpu=H1000", "bad-value", "H100"),
        ("hpn32:routing=emcp", "bad-value", "ecmp"),
        ("hpn32:nic=fast", "bad-value", "400Gbps"),
        ("hpn32:oversubscription=nan", "bad-value", "2:1"),
        ("hpn32:planes=2", "bad-value", "ports"),
        ("hpn32:gpus=64", "repeated-key", "remove"),
        ("hpn0", "bad-value", "from 1"),
        ("hpn2000000", "bad-value", "1,048,576"),
        ("hpn1048576:hosts_per_segment=1", "too-large", "fewer"),
    ],
)
def test_a_wrong_name_gets_its_remedy(name, code, remedy):
    (fault,) = errors(sf.load_cluster, name)
    assert fault.code == code
    assert remedy in fault.help


def test_a_local_file_wins_over_a_family_and_a_folder_does_not(save, tmp_path):
    save("2 2 0 0 1 A100\n\n0 1 100Gbps 1us 0\n", "hpn32")
    (tmp_path / "hpn64").mkdir()
    assert (sf.load_cluster("hpn32").gpus, sf.load_cluster("hpn64").gpus) == (2, 64)
