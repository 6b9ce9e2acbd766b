"""Shortest-path kernels. GPUs never forward, so between its two GPUs a path holds only switches.

A *leg* is one GPU-to-GPU transfer, and a *bundle* is a set of legs whose link loads are summed. An *exit* is an
outgoing edge of a node; a whole route across a PCIe tree counts as one (see `pcie_paths`).

Distances come from one breadth-first search of the switches per set of ToRs, shared by all GPUs under that set.
It runs on *columns*, each of which stands for switches that are alike (see `symmetry`).
"""

from typing import NamedTuple

import numpy as np

from simfront.arrays import Floats, Ints, Records
from simfront.cluster.routing.pcie_paths import Hop
from simfront.jit import bare_kernel, helper, inline, wide

# How a transfer chooses among shortest paths.
MEASURE = 0  # it does not: only its length is wanted
HASH = 1  # ECMP: one path, by a hash
HASH_NETWORK = 2  # one path over the network, but striped over a host's NVLinks
SPRAY = 3  # all paths, in proportion to what each can carry
EVEN = 4  # all paths, equally at each node: what hashing gives on average
BALANCED = 5  # as HASH_NETWORK, but on the path that the call's earlier legs have loaded least: HPN's path choice

NO_PATH = 0
_FAR = 1 << 30
_NVL = int(Hop.NVL)
_TIE = 1 + 1e-9
_MASK = 0xFFFFFFFF
_GPU_HASH_SEED = 0x8BADF00D
_DESTINATION_PORT = 100

NODE = np.dtype(
    [
        ("first", "i8"),  # its exits are exits[first:end], sorted by target; from `switches` on they lead to switches
        ("switches", "i8"),
        ("end", "i8"),
        ("column", "i8"),  # in the table of depths; -1 for a switch that has no other switch beside it
        ("tor_set", "i8"),  # equal for GPUs that are plugged into the same such switches
        ("twin", "i8"),  # equal if all their cables out of their hosts are alike, and go to the same nodes
        ("adjacent_to", "i8"),  # scratch: a destination GPU that it has a cable to
        ("share", "f8"),  # scratch: the part of a sprayed transfer that passes here
        ("onward", "f8"),  # scratch: the capacity from here to the destination, or the cost of the cheapest path
        ("latency", "f8"),  # scratch: the longest latency from the source
        ("nvswitch", "?"),
        ("beside_nvswitch", "?"),
        ("seen", "?"),
    ],
    align=True,
)

# A leg. The kernel fills in the fields from `length` on.
LEG = np.dtype(
    [
        ("source", "i8"),
        ("target", "i8"),
        ("port", "i4"),  # the UDP source port, which is hashed
        ("egress", "i4"),  # which of the source's ports to leave by, modulo their number; -1 to hash that too
        ("load", "f8"),  # what it puts on each link of its path
        ("length", "i4"),  # in links, or NO_PATH
        ("follower", "i4"),  # scratch: the next leg of the bundle between twins of its two GPUs, or -1
        ("hop", "i1"),  # a `pcie_paths.Hop`: NET, or how far apart the two GPUs are in their host
        ("staged", "?"),  # the sender copies into host memory first
        ("on_nvlink", "?"),
        ("forks", "?"),  # it had a choice of paths
        ("reply", "?"),  # given: it carries ACKs, so its two UDP ports are swapped
        ("leads", "?"),  # scratch: it is sprayed together with the legs that follow from `follower`
        ("latency", "f8"),
    ],
    align=True,
)


class RoutingTables(NamedTuple):
    """The graph as the kernels read it, with their cache of distances and their scratch space."""

    nodes: Records
    exits: Records
    exit_targets: Ints  # their targets again, close together for searching
    exit_columns: Ints  # per exit: that of its target
    alike_exits: Ints  # per exit: how many in a row, from it on, have its source and that column
    fan: Ints  # [exit, 2]: how many links it stands for at its source, and at its target
    first_neighbour: Ints  # column c is joined to the columns `neighbours[first_neighbour[c]:first_neighbour[c + 1]]`
    neighbours: Ints
    depths: Ints  # [tor_set % rows, column]: links to a GPU under that ToR set, or 0 if there is no path
    row_sets: Ints  # the ToR set that each row of `depths` holds at present
    queue: Ints  # scratch, per node
    options: Ints  # scratch, per exit
    load: Floats  # scratch, per link; zero between calls
    touched: Ints  # scratch, per link
    leaders: Ints  # scratch: by a hash of two GPUs' twins, a leg between them that others can be sprayed with
    usage: Floats  # per link: the load that BALANCED has put there


@helper
def murmur3(source: int, target: int, port: int, seed: int, reply: bool = False) -> int:
    """MurmurHash3 (x86, 32 bits) of the two addresses and the two ports, laid out as in SimAI's switches."""
    state = seed & _MASK
    ports = _DESTINATION_PORT | (port & 0xFFFF) << 16 if reply else (port & 0xFFFF) | _DESTINATION_PORT << 16
    for word in (0x0B000001 + (source << 8), 0x0B000001 + (target << 8), ports):
        word = word * 0xCC9E2D51 & _MASK
        state ^= ((word << 15 | word >> 17) & _MASK) * 0x1B873593 & _MASK
        state = (((state << 13 | state >> 19) & _MASK) * 5 + 0xE6546B64) & _MASK
    state ^= 12
    state = (state ^ state >> 16) * 0x85EBCA6B & _MASK
    state = (state ^ state >> 13) * 0xC2B2AE35 & _MASK
    return state ^ state >> 16


@helper
def _search(tables: RoutingTables, row: int, target: int) -> None:
    depth, queue, count = tables.depths[row], tables.queue, 0
    for column in range(len(depth)):
        depth[column] = 0
    for index in range(tables.nodes[target]["switches"], tables.nodes[target]["end"]):
        column = tables.exit_columns[index]
        if column >= 0 and depth[column] == 0:
            depth[column], queue[count] = 1, column
            count += 1
    at = 0
    while at < count:
        for index in range(tables.first_neighbour[queue[at]], tables.first_neighbour[queue[at] + 1]):
            column = tables.neighbours[index]
            if depth[column] == 0:
                depth[column], queue[count] = depth[queue[at]] + 1, column
                count += 1
        at += 1


@inline
def _first_exit_to(nodes: Records, targets: Ints, node: int, target: int) -> int:
    """Binary search: the node's first exit whose target is not below `target`."""
    low: int = nodes[node]["first"]
    count = nodes[node]["end"] - low
    while count:
        half = count >> 1
        low += count - half if targets[low + half] < target else 0
        count = half
    return low


@inline
def _length(tables: RoutingTables, source: int, target: int) -> int:
    """Return the links from source to target. If there are more than two, the target's depths are left ready."""
    nodes, targets, depths, row_sets = tables.nodes, tables.exit_targets, tables.depths, tables.row_sets
    for index in range(nodes[target]["first"], nodes[target]["end"]):
        if targets[index] == source:
            return 1
        nodes[targets[index]]["adjacent_to"] = target
    for index in range(nodes[source]["switches"], nodes[source]["end"]):
        if nodes[targets[index]]["adjacent_to"] == target:
            return 2
    row = nodes[target]["tor_set"] % len(row_sets)
    if row_sets[row] != nodes[target]["tor_set"]:
        row_sets[row] = nodes[target]["tor_set"]
        _search(tables, row, target)
    best = _FAR
    for index in range(nodes[source]["switches"], nodes[source]["end"]):
        column = tables.exit_columns[index]
        if column >= 0 and depths[row, column]:
            best = min(best, depths[row, column] + 1)
    return best if best < _FAR else NO_PATH


@inline
def _next_exits(tables: RoutingTables, depth: Ints, node: int, left: int, target: int, used: int) -> int:
    """List the exits that bring a node, `left` links from the target, one link nearer.

    They go into `options` from `used` on. Return where they end.
    """
    nodes, targets, out, count = tables.nodes, tables.exit_targets, tables.options, used
    if left > 2:
        index = nodes[node]["switches"]
        while index < nodes[node]["end"]:
            column, alike = tables.exit_columns[index], tables.alike_exits[index]
            if column >= 0 and depth[column] == left - 1:
                for nth in range(alike):
                    out[np.uint64(count + nth)] = index + nth
                count += alike
            index += alike
    else:  # Look from the target's side: it has a few neighbours, where a switch has hundreds.
        previous = -1
        first, end = (nodes[target]["switches"], nodes[target]["end"]) if left == 2 else (0, 1)
        for back in range(first, end):
            wanted = wide(targets[back]) if left == 2 else target
            index = _first_exit_to(nodes, targets, node, wanted)
            while wanted != previous and index < nodes[node]["end"] and targets[index] == wanted:
                out[count] = index
                count += 1
                index += 1
            previous = wanted
    inside = used  # An NVSwitch displaces a network switch at the same distance.
    for at in range(used, count if nodes[node]["beside_nvswitch"] else used):
        if nodes[targets[out[at]]]["nvswitch"]:
            out[inside] = out[at]
            inside += 1
    return inside if inside > used else count


@inline
def _add(load: Floats, touched: Ints, count: int, link: int, share: float) -> int:
    if load[link] == 0 and share > 0:
        touched[count] = link
        count += 1
    load[link] += share
    return count


@inline
def _hash_path(tables: RoutingTables, depth: Ints, legs: Records, at: int, options: int, seed: int, count: int) -> int:
    """Follow a leg's hash. Its source's `options` are listed already."""
    leg = legs[at]
    source, target = leg["source"], leg["target"]
    node = source
    for left in range(leg["length"], 0, -1):
        if node != source:
            options = _next_exits(tables, depth, node, left, target, wide(0))
        pick = 0
        if options > 1:
            leg["forks"] = True
            salt = (_GPU_HASH_SEED if node == source else node) + seed
            pinned = node == source and leg["egress"] >= 0
            turn = leg["egress"] if pinned else murmur3(source, target, wide(leg["port"]), salt, leg["reply"])
            pick = turn % options
            if leg["egress"] < 0:  # SimAI's flows, for which next hops are listed from the highest node down
                pick = options - 1 - pick
        taken = tables.exits[tables.options[pick]]
        count = _add(tables.load, tables.touched, count, taken["link"], leg["load"])
        leg["latency"] += taken["latency"]
        node = taken["target"]
    return count


@inline
def _all_paths(tables: RoutingTables, depth: Ints, legs: Records, at: int) -> int:
    """List in `options` the exits on all shortest paths, nearest the source first, and clear their nodes' scratch."""
    nodes, exits, queue, options, leg = tables.nodes, tables.exits, tables.queue, tables.options, legs[at]
    queue[0] = leg["source"]
    level, reached, used = 0, 1, wide(0)
    for left in range(leg["length"], 0, -1):
        level_end = reached
        for waiting in range(level, level_end):
            first, used = used, _next_exits(tables, depth, queue[waiting], left, leg["target"], used)
            for option in range(first, used):
                onward = exits[options[option]]["target"]
                if not nodes[onward]["seen"]:
                    nodes[onward]["seen"], queue[reached] = True, onward
                    reached += 1
        level = level_end
    for waiting in range(reached):
        node = nodes[queue[waiting]]
        node["seen"] = False
        node["share"] = node["onward"] = node["latency"] = 0.0
    return used


@helper
def _least_loaded_path(tables: RoutingTables, depth: Ints, legs: Records, at: int, seed: int, count: int) -> int:
    nodes, exits, options, usage, leg = tables.nodes, tables.exits, tables.options, tables.usage, legs[at]
    used = _all_paths(tables, depth, legs, at)
    for option in range(used):
        nodes[exits[options[option]]["source"]]["onward"] = np.inf
    for back in range(used - 1, -1, -1):
        edge = exits[options[back]]
        cost = (usage[edge["link"]] + leg["load"]) ** 2 / edge["rate"] + nodes[edge["target"]]["onward"]
        nodes[edge["source"]]["onward"] = min(nodes[edge["source"]]["onward"], cost)
    node, first = leg["source"], 0
    while node != leg["target"]:
        while exits[options[first]]["source"] != node:
            first += 1
        end = first
        while end < used and exits[options[end]]["source"] == node:
            end += 1
        # The search starts at a hashed place, so that separate calls do not all prefer the same free path.
        pinned = node == leg["source"] and leg["egress"] >= 0
        turn = leg["egress"] if pinned else murmur3(leg["source"], leg["target"], wide(leg["port"]), node + seed)
        for tried in range(end - first):
            edge = exits[options[first + (turn + tried) % (end - first)]]
            cost = (usage[edge["link"]] + leg["load"]) ** 2 / edge["rate"] + nodes[edge["target"]]["onward"]
            if pinned or cost <= nodes[node]["onward"] * _TIE:
                break
        usage[edge["link"]] += leg["load"]
        count = _add(tables.load, tables.touched, count, edge["link"], leg["load"])
        leg["latency"] += edge["latency"]
        node = edge["target"]
    leg["forks"] = used > leg["length"]
    return count


@inline
def _join_leader(tables: RoutingTables, legs: Records, first: int, at: int) -> None:
    """Attach a leg to one from `first` on with the same paths but for the two end links, or make it a leader."""
    nodes, leg = tables.nodes, legs[at]
    source, target = nodes[leg["source"]]["twin"], nodes[leg["target"]]["twin"]
    slot = (source * 40503 + target) % len(tables.leaders)
    leg["leads"], leg["follower"] = True, -1
    if first <= tables.leaders[slot] < at:
        leader = legs[tables.leaders[slot]]
        if leader["leads"] and nodes[leader["source"]]["twin"] == source and nodes[leader["target"]]["twin"] == target:
            leg["leads"], leg["follower"], leader["follower"] = False, leader["follower"], at
            return
    tables.leaders[slot] = at


@helper
def _add_at_ends(tables: RoutingTables, legs: Records, at: int, index: int, share: float, count: int) -> int:
    """Add a share of a leader's first or last exit to the matching exit of each of its followers."""
    nodes, exits, edge = tables.nodes, tables.exits, tables.exits[index]
    is_first = edge["source"] == legs[at]["source"]
    nth = index - _first_exit_to(nodes, tables.exit_targets, edge["source"], edge["target"])
    while at >= 0:
        leg = legs[at]
        source, target = (leg["source"], edge["target"]) if is_first else (edge["source"], leg["target"])
        link = exits[_first_exit_to(nodes, tables.exit_targets, source, target) + nth]["link"]
        count = _add(tables.load, tables.touched, count, link, share * leg["load"])
        at = leg["follower"]
    return count


@inline
def _spray(tables: RoutingTables, depth: Ints, legs: Records, at: int, by_capacity: bool, count: int) -> int:
    nodes, exits, options, leg = tables.nodes, tables.exits, tables.options, legs[at]
    used = _all_paths(tables, depth, legs, at)
    load, follower = 0.0, at
    while follower >= 0:
        load += legs[follower]["load"]
        follower = legs[follower]["follower"]
    nodes[leg["source"]]["share"] = 1.0
    nodes[leg["target"]]["onward"] = np.inf
    for back in range(used - 1, -1, -1):
        edge = exits[options[back]]
        room = min(edge["rate"], nodes[edge["target"]]["onward"]) if by_capacity else 1.0
        nodes[edge["source"]]["onward"] += room * tables.fan[options[back], 0]
    for option in range(used):
        index = options[option]
        edge = exits[index]
        here, there = nodes[edge["source"]], nodes[edge["target"]]
        share = here["share"] * (min(edge["rate"], there["onward"]) if by_capacity else 1.0) / here["onward"]
        there["share"] += share * tables.fan[index, 1]
        there["latency"] = max(there["latency"], here["latency"] + edge["latency"])
        if leg["follower"] >= 0 and (edge["source"] == leg["source"] or edge["target"] == leg["target"]):
            count = _add_at_ends(tables, legs, at, index, share, count)
        else:
            count = _add(tables.load, tables.touched, count, edge["link"], share * load)
    while at >= 0:
        legs[at]["forks"], legs[at]["latency"] = used > leg["length"], nodes[leg["target"]]["latency"]
        at = legs[at]["follower"]
    return count


@bare_kernel
def route(
    tables: RoutingTables,
    legs: Records,
    first_leg: Ints,
    mode: int,
    seed: int,
    bundle: int,
    start: Ints,
    link: Ints,
    load: Floats,
) -> int:
    """Route bundles of legs from `bundle` on, and add up each bundle's load on each link.

    Bundle b is `legs[first_leg[b]:first_leg[b + 1]]`; its links and loads go to `start[b]:start[b + 1]` of `link` and
    `load`. Return the first bundle for which those two have no room, or the number of bundles.
    """
    nodes, exits = tables.nodes, tables.exits
    while bundle < len(first_leg) - 1:
        count = wide(0)
        for at in range(first_leg[bundle], first_leg[bundle + 1]):
            leg = legs[at]
            source, target = leg["source"], leg["target"]
            leg["length"] = _length(tables, source, target)
            leg["latency"], leg["leads"], leg["follower"] = 0.0, False, -1
            if leg["length"] == NO_PATH:
                continue
            depth = tables.depths[nodes[target]["tor_set"] % len(tables.row_sets)]
            options = _next_exits(tables, depth, source, wide(leg["length"]), target, wide(0))
            first = exits[tables.options[0]]
            leg["hop"], leg["staged"], leg["on_nvlink"] = first["hop"], first["staged"], first["hop"] == _NVL
            settled = mode == BALANCED and leg["length"] <= 2 and leg["egress"] >= 0  # already in `usage`
            if mode == HASH or ((mode == HASH_NETWORK or settled) and not leg["on_nvlink"]):
                count = _hash_path(tables, depth, legs, at, options, seed, count)
            elif mode == BALANCED and not leg["on_nvlink"]:
                count = _least_loaded_path(tables, depth, legs, at, seed, count)
            elif mode != MEASURE and leg["length"] > 2:
                _join_leader(tables, legs, first_leg[bundle], at)
            elif mode != MEASURE:
                count = _spray(tables, depth, legs, at, mode != EVEN, count)
        for at in range(first_leg[bundle], first_leg[bundle + 1]):
            if legs[at]["leads"]:
                source, target = legs[at]["source"], legs[at]["target"]
                _length(tables, source, target)
                depth = tables.depths[nodes[target]["tor_set"] % len(tables.row_sets)]
                count = _spray(tables, depth, legs, at, mode != EVEN, count)
        fits = start[bundle] + count <= len(link)
        for at in range(count):
            if fits:
                link[start[bundle] + at] = tables.touched[at]
                load[start[bundle] + at] = tables.load[tables.touched[at]]
            tables.load[tables.touched[at]] = 0.0
        if not fits:
            break
        start[bundle + 1] = start[bundle] + count
        bundle += 1
    return bundle
