"""Lays out a cluster's graph as the tables that the routing kernels read."""

import numpy as np

from simfront.arrays import Bools, Ints, Records
from simfront.cluster.graph import Graph
from simfront.cluster.routing.kernels import paths
from simfront.cluster.routing.pcie_paths import PciePaths
from simfront.cluster.routing.symmetry import MergedLinks

_DEPTH_TABLE_ENTRIES = 2**26
_LEADERS = 2**18


def routing_tables(graph: Graph, pcie: PciePaths, alike: Ints) -> paths.RoutingTables:
    """Return the tables of the whole graph. `alike` has, for each node, the lowest that is like it."""
    exits, links = pcie.exits, max(len(pcie.start) - 1, 2 * len(graph.ends))
    source, target = exits["source"].copy(), exits["target"].copy()
    nodes = _with_exits(np.zeros(graph.nodes, paths.NODE), source, target, graph.gpus)
    in_fabric = nodes["end"] > nodes["switches"]
    in_fabric[: graph.gpus] = False
    has_column = in_fabric & (alike == np.arange(graph.nodes))
    column = nodes["column"] = np.where(in_fabric, np.cumsum(has_column)[alike] - 1, -1).astype(np.int32)
    nodes["nvswitch"], nodes["adjacent_to"] = graph.is_nvswitch, -1
    nodes["beside_nvswitch"][source[graph.is_nvswitch[target]]] = True

    plugs = np.flatnonzero((source < graph.gpus) & in_fabric[target])
    tor_set = nodes["tor_set"][: graph.gpus] = _plug_classes(source[plugs], target[plugs], graph.gpus)
    plugs = _leaving_hosts(graph, source, target, in_fabric)
    kind = target[plugs]
    for trait in (exits[name][plugs] for name in ("rate", "latency", "hop", "staged")):
        if (trait != trait[:1]).any():
            kind = np.unique(kind * len(plugs) + np.unique(trait, return_inverse=True)[1], return_inverse=True)[1]
    twin = nodes["twin"][: graph.gpus] = _plug_classes(source[plugs], kind, graph.gpus)

    columns, inside = max(int(has_column.sum()), 1), has_column[source] & in_fabric[target]
    here, there = np.divmod(np.unique(column[source[inside]] * np.int64(columns) + column[target[inside]]), columns)
    rows = max(min(int(tor_set.max()) + 1, _DEPTH_TABLE_ENTRIES // columns), 1)
    exit_columns = column[target]
    return paths.RoutingTables(
        nodes=nodes,
        exits=exits,
        exit_targets=target.astype(np.int32),
        exit_columns=exit_columns,
        alike_exits=_alike_exits(source, exit_columns),
        fan=np.ones((len(exits), 2), np.int32),
        first_neighbour=np.searchsorted(here, np.arange(columns + 1)),
        neighbours=there,
        depths=np.zeros((rows, columns), np.int32),
        row_sets=np.full(rows, -1),
        queue=np.zeros(graph.nodes, np.int64),
        options=np.zeros(len(exits), np.int64),
        load=np.zeros(links),
        touched=np.zeros(links, np.int64),
        leaders=np.full(min((int(twin.max()) + 1) ** 2 * 4, _LEADERS) + 1, -1),
        usage=np.zeros(links),
    )


def merged_tables(tables: paths.RoutingTables, merged: MergedLinks, gpus: int) -> paths.RoutingTables:
    """Return tables with only the links that stand for the others. They share the rest with `tables`."""
    source, target = merged.exits["source"], merged.exits["target"]
    nodes = _with_exits(tables.nodes.copy(), source, target, gpus)
    columns = nodes["column"][target].astype(np.int32)
    alike = _alike_exits(source, columns)
    return tables._replace(
        nodes=nodes,
        exits=merged.exits,
        exit_targets=target.astype(np.int32),
        exit_columns=columns,
        alike_exits=alike,
        fan=merged.fan,
    )


def measuring_tables(tables: paths.RoutingTables) -> paths.RoutingTables:
    """Return tables with their own copy of all that the mode MEASURE writes to."""
    return tables._replace(
        nodes=tables.nodes.copy(),
        depths=np.empty_like(tables.depths),
        row_sets=np.full_like(tables.row_sets, -1),
        queue=np.empty_like(tables.queue),
        options=np.empty_like(tables.options),
    )


def _alike_exits(source: Ints, columns: Ints) -> Ints:
    is_last = np.ones(len(source), bool)
    is_last[:-1] = (source[1:] != source[:-1]) | (columns[1:] != columns[:-1])
    ends = np.flatnonzero(is_last) + 1
    return (np.repeat(ends, np.diff(ends, prepend=0)) - np.arange(len(source))).astype(np.int32)


def _with_exits(nodes: Records, source: Ints, target: Ints, gpus: int) -> Records:
    count = np.bincount(source, minlength=len(nodes))
    nodes["end"] = np.cumsum(count)
    nodes["first"] = nodes["end"] - count
    nodes["switches"] = nodes["first"] + np.bincount(source[target < gpus], minlength=len(nodes))
    return nodes


def _leaving_hosts(graph: Graph, source: Ints, target: Ints, in_fabric: Bools) -> Ints:
    """Return the GPUs' exits by which a path can lead to another host."""
    own = np.flatnonzero(source < graph.gpus)
    host, reached = source[own] // graph.gpus_per_host, target[own]
    some_host, is_shared = np.zeros(graph.nodes, np.int64), in_fabric.copy()
    some_host[reached] = host
    is_shared[reached[some_host[reached] != host]] = True
    return own[np.where(reached < graph.gpus, reached // graph.gpus_per_host != host, is_shared[reached])]


def _plug_classes(gpu: Ints, plug_kind: Ints, gpus: int) -> Ints:
    """Number the GPUs so that two match exactly when some of their cables are of the same kinds."""
    number: Ints = np.zeros(gpus, np.int64)
    position = np.arange(len(gpu)) - np.searchsorted(gpu, gpu)
    for nth in range(int(position.max(initial=-1)) + 1):
        plug = np.zeros(gpus, np.int64)
        plug[gpu[position == nth]] = plug_kind[position == nth] + 1
        number = np.unique(number * (plug.max() + 1) + plug, return_inverse=True)[1]
    return number
