"""Builds a cluster: copies of one host under a Clos network of up to three tiers.

Port p of the NICs on rail r of a segment's hosts goes to one ToR, as in Alibaba's HPN (Qian et al., SIGCOMM 2024). A
ToR's uplinks are spread over the aggregation switches of its plane and pod, and theirs over the plane's core switches.
Nodes are numbered as SimAI's generator numbers them, because path hashes depend on the numbers; PCIe trees come last.
"""

import math
from typing import NamedTuple

import numpy as np

from simfront import limits
from simfront.arrays import Floats, Ints
from simfront.cluster.graph import GPU, NIC, NVSWITCH, PCIE, SWITCH, Graph
from simfront.cluster.host.boards import Board, nic_rate, pcie_rate
from simfront.cluster.parts import LARGEST_RADIX, PORT_RATES
from simfront.cluster.spec import ClusterSpec
from simfront.diagnostics import Findings
from simfront.diagnostics.phrases import plural
from simfront.units import format_bit_rate, format_byte_rate

_MOST_HALVINGS = 4  # from 400G down to 25G
_MOST_EXCESS = 9 / 8  # of whole cables over the capacity that a ratio asks for, before slower ones are tried
_FEWEST_UPLINKS = 2  # A switch that needs less than so many cables' capacity meets its ratio by rate limits.
_CORES_PER_PLANE = 8


class _Uplinks(NamedTuple):
    """The uplinks of one tier of switches: each has `per_switch` cables, to `switches` upper ones round-robin."""

    per_switch: int = 0
    switches: int = 0
    rate: float = 1.0

    def cables(self, lower: Ints, first_upper: Ints, place: Ints) -> Ints:
        upper = (place[:, None] * self.per_switch + np.arange(self.per_switch)) % max(self.switches, 1)
        return np.column_stack([np.repeat(lower, self.per_switch), (first_upper[:, None] + upper).ravel()])


def build_graph(spec: ClusterSpec, board: Board, findings: Findings) -> Graph:
    gpus, per_host = spec.gpus, min(spec.gpus_per_host, spec.gpus)
    hosts, role = math.ceil(gpus / per_host), np.array(board.role, np.int8)
    nics = np.array([node for node in board.nics if role[node] == NIC or node < gpus])
    rate = nic_rate(spec, len(board.nics))
    if len(board.nics) != spec.gpus_per_host and spec.nic:
        message = f"nic is the rate per GPU, so a host has {plural(len(board.nics), 'NIC')} of {format_bit_rate(rate)}"
        findings.note("nic-rate", message, "nic_rate sets the rate of each NIC")
    if role[nics[0]] == NIC and rate > pcie_rate(spec):
        message = f"PCIe holds each NIC of {format_bit_rate(rate)} to {format_byte_rate(pcie_rate(spec))}"
        findings.note("nic-rate", message, "set pcie if the slots are faster")
    if (spec.rails or 0) > len(board.nics):
        findings.note("no-effect", f"rails={spec.rails} counts as {len(board.nics)}, the NICs of a host")
    rails = min(spec.rails or len(nics), len(nics))
    if spec.ports % spec.planes:
        message = f"NICs with {plural(spec.ports, 'port')} cannot be shared evenly among {spec.planes} planes"
        remedy = f"set planes to 1, or ports to {spec.planes}"
        findings.error("bad-value", message, remedy, spec.lines_of("planes", "ports"))
    findings.stop_on_errors()

    segments = math.ceil(hosts / spec.hosts_per_segment)
    tors = spec.ports * segments * rails
    planes = spec.planes * (rails if spec.rail_only else 1)
    per_segment = spec.ports * rails // planes  # ToRs of one plane
    segments_per_pod = _segments_per_pod(spec, segments, per_segment)
    pods = math.ceil(segments / segments_per_pod)
    down = min(hosts, spec.hosts_per_segment) * math.ceil(len(nics) / rails) * rate / spec.ports
    one_tier = (spec.switch_ports or spec.rail_only) and tors == planes and not spec.oversubscription
    aggs = _Uplinks() if one_tier else _aggregation(spec, down, segments_per_pod * per_segment, pods, findings)
    cores = _core(spec, aggs, segments_per_pod * per_segment, pods, findings) if pods > 1 else _Uplinks()
    all_aggs = pods * planes * aggs.switches
    on_boards = hosts * (len(board.cables) + len(nics) * spec.ports)
    if on_boards + tors * aggs.per_switch + all_aggs * cores.per_switch > limits.CABLES:
        message = f"the fabric would have over {limits.CABLES:,} cables, which is the limit"
        lines = spec.lines_of("aggs_per_plane", "hosts_per_segment", "gpus")
        findings.error("too-large", message, "use fewer GPUs, fewer aggregation switches or larger segments", lines)
    findings.stop_on_errors()
    if gpus % per_host:
        findings.note("partial-host", f"the last host has {gpus % per_host} of {per_host} GPUs")

    first_tor = gpus + hosts * board.role.count(NVSWITCH)
    first_agg = first_tor + tors
    first_core = first_agg + all_aggs
    first_tree = first_core + planes * cores.switches
    node = _host_nodes(role, hosts, gpus, first_tree)
    inside = np.array(board.cables, np.float64).reshape(-1, 3)
    host_tor = first_tor + np.arange(hosts)[:, None] // spec.hosts_per_segment * rails + np.arange(len(nics)) % rails
    port_tor = host_tor[..., None] + np.arange(spec.ports) * segments * rails
    tor, agg = np.arange(tors), np.arange(all_aggs)
    port, segment = np.divmod(tor // rails, segments)
    tor_plane = segment // segments_per_pod * planes + (tor % rails * spec.planes + port % spec.planes) % planes
    agg_plane, agg_place = np.divmod(agg, max(aggs.switches, 1))
    tiers: list[tuple[Ints, Floats | float]] = [
        (node[:, inside[:, :2].astype(np.int64)].reshape(-1, 2), np.tile(inside[:, 2], hosts)),
        (np.column_stack([np.repeat(node[:, nics], spec.ports), port_tor.ravel()]), rate / spec.ports),
        (aggs.cables(first_tor + tor, first_agg + tor_plane * aggs.switches, 0 * tor), aggs.rate),
        (cores.cables(first_agg + agg, first_core + agg_plane % planes * cores.switches, agg_place), cores.rate),
    ]
    ends = np.concatenate([cables for cables, _ in tiers])
    rates = np.concatenate([np.broadcast_to(each, len(cables)) for cables, each in tiers])
    latencies = np.where(np.arange(len(ends)) < len(tiers[0][0]), spec.nvlink_latency, spec.link_latency)
    roles = np.repeat([GPU, NVSWITCH, SWITCH], [gpus, first_tor - gpus, first_tree - first_tor])
    present = np.minimum(*ends.T) >= 0
    return Graph(
        gpus=gpus,
        gpus_per_host=per_host,
        role=np.concatenate([roles, np.tile(role[role >= PCIE], hosts)]).astype(np.int8),
        ends=ends[present].astype(np.int32),
        rate_bytes_per_s=rates[present],
        latency_s=latencies[present],
        p2p=board.p2p,
    )


def _host_nodes(role: Ints, hosts: int, gpus: int, first_tree: int) -> Ints:
    """Return [host, node of the board]: its number in the cluster, or -1 for a GPU that the last host lacks."""
    node = np.empty((hosts, len(role)), np.int64)
    for first, of_kind in ((0, role == GPU), (gpus, role == NVSWITCH), (first_tree, role >= PCIE)):
        node[:, of_kind] = first + np.arange(hosts * of_kind.sum()).reshape(hosts, -1)
    node[(node >= gpus) & (role == GPU)] = -1
    return node


def _segments_per_pod(spec: ClusterSpec, segments: int, tors_per_segment: int) -> int:
    """Size a pod. A fat tree has two tiers while one switch can reach every ToR; then half its ports lead up."""
    if not spec.segments_per_pod and spec.switch_ports and segments * tors_per_segment > spec.switch_ports:
        return max(spec.switch_ports // 2 // tors_per_segment, 1)
    return min(spec.segments_per_pod or segments, segments)


def _aggregation(spec: ClusterSpec, down_bytes_per_s: float, tors: int, pods: int, findings: Findings) -> _Uplinks:
    """Size the aggregation tier over a pod's `tors` ToRs in one plane."""
    if spec.aggs_per_plane and not (spec.oversubscription or spec.switch_ports):
        return _Uplinks(spec.aggs_per_plane, spec.aggs_per_plane, spec.uplink)
    count, rate = _whole_cables(down_bytes_per_s / (spec.oversubscription or 1), spec.uplink)
    if spec.oversubscription:
        message = f"for {spec.oversubscription:g}:1 oversubscription each ToR has {_uplink_words(count, rate)}"
        if spec.aggs_per_plane and not spec.switch_ports:
            message += f", in place of {spec.aggs_per_plane} of {format_bit_rate(spec.uplink)}"
        findings.note("uplinks-sized", message)
        _note_rounding("oversubscription", spec.oversubscription, down_bytes_per_s, count, rate, findings)
    switches = count
    if spec.switch_ports:
        room = spec.switch_ports // (2 if pods > 1 else 1)
        switches = min(spec.aggs_per_plane or _fewest_switches(count, tors, room), count)
    return _Uplinks(count, switches, rate)


def _core(spec: ClusterSpec, aggs: _Uplinks, tors: int, pods: int, findings: Findings) -> _Uplinks:
    """Size the core tier of one plane, whose pods have `tors` ToRs each."""
    count, rate = spec.cores_per_plane or _CORES_PER_PLANE, aggs.rate
    if spec.core_oversubscription or spec.switch_ports:
        down_bytes_per_s = tors * math.ceil(aggs.per_switch / aggs.switches) * aggs.rate
        count, rate = _whole_cables(down_bytes_per_s / (spec.core_oversubscription or 1), aggs.rate)
        _note_rounding(
            "core_oversubscription", spec.core_oversubscription or 1, down_bytes_per_s, count, rate, findings
        )
    per_pod = count * aggs.switches
    if spec.switch_ports:
        switches = min(spec.cores_per_plane or _fewest_switches(per_pod, pods, spec.switch_ports), per_pod)
    elif aggs.switches * pods > LARGEST_RADIX and count != spec.cores_per_plane:
        switches = count * _fewest_switches(aggs.switches, pods, LARGEST_RADIX)  # No switch could reach them all.
    else:
        switches = count
    if spec.cores_per_plane and spec.core_oversubscription and not spec.switch_ports:
        message = f"core_oversubscription gives each plane {plural(switches, 'core switch', 'core switches')}"
        findings.note("uplinks-sized", f"{message}, in place of {spec.cores_per_plane}")
    return _Uplinks(count, switches, rate)


def _whole_cables(capacity: float, fastest: float) -> tuple[int, float]:
    """Return the number and the rate of the cables that give a switch at least `capacity`.

    Their rate is `fastest`, or a standard rate that halving it gives: the first that is exact, or else is near enough.
    """
    halved = (fastest / 2**times for times in range(1, _MOST_HALVINGS + 1))
    rates = [fastest, *(rate for rate in halved if rate in PORT_RATES)]
    needs = {rate: round(capacity / rate, 9) for rate in rates}
    if exact := [rate for rate, need in needs.items() if need and need.is_integer()]:
        return int(needs[exact[0]]), exact[0]
    if needs[fastest] < _FEWEST_UPLINKS:
        count = math.ceil(needs[fastest]) or 1
        return count, capacity / count
    rate = min(rates, key=lambda rate: max(round(math.ceil(needs[rate]) / needs[rate], 6), _MOST_EXCESS))
    return math.ceil(needs[rate]), rate


def _note_rounding(key: str, asked: float, down: float, count: int, rate: float, findings: Findings) -> None:
    if not math.isclose(built := down / (count * rate), asked):
        message = f"whole cables make the {key} {built:.3g}:1, not {asked:g}:1: {_uplink_words(count, rate)}"
        findings.note("ratio-rounded", f"{message} for each switch")


def _uplink_words(count: int, rate: float) -> str:
    return f"{plural(count, 'uplink')} of {format_bit_rate(rate)}"


def _fewest_switches(cables: int, groups: int, ports: int) -> int:
    """Return the fewest switches (two or more, if possible) that split each group's cables evenly and fit them."""
    least = max(math.ceil(cables * groups / max(ports, 1)), 2)
    return next((count for count in range(least, min(cables, limits.CABLES)) if cables % count == 0), cables)
