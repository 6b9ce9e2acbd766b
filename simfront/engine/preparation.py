"""Prepares collectives for the runtime: routes each once, and picks its fastest algorithm on an empty network."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count, islice

import numpy as np

from simfront.arrays import Floats
from simfront.cluster.health import ClusterState
from simfront.cluster.routing.router import NoPathError
from simfront.cluster.transport import Transport
from simfront.collectives.base import ArrayPlan, CollectiveRequest, Flows, Plan, options_by_size
from simfront.collectives.patterns import TooManyPairsError
from simfront.diagnostics import Findings
from simfront.engine.algorithm_choice import ManySizes, OneSize, SplitFlows
from simfront.engine.backends.maxmin.folding import fold_flows, links_that_matter, only_links
from simfront.engine.backends.packet.fabric import Fabric
from simfront.engine.congestion.all_packets import AllPackets
from simfront.engine.congestion.auto import PacketsWhereNeeded
from simfront.engine.congestion.base import Copies, FlowsOnly
from simfront.engine.isolated import stopwatch
from simfront.engine.options import BackendChoice, EngineOptions
from simfront.engine.prepared import SMALL, Batch, CollectiveSpec, Communicator, PreparedCollective
from simfront.ops import Op
from simfront.progress import Parts

_Choices = Sequence[OneSize | ManySizes]
_MANY_SIZES = 16  # from which arrays are quicker
_CONGESTION = {BackendChoice.FLOW: FlowsOnly, BackendChoice.PACKET: AllPackets, BackendChoice.AUTO: PacketsWhereNeeded}


class Preparer:
    """Turns specs into prepared collectives on one back end, for one state of the cluster.

    `closed` promises that `prepare` is called only once. Only then is it known which links can never be a bottleneck.
    """

    def __init__(self, state: ClusterState, options: EngineOptions, findings: Findings, *, closed: bool) -> None:
        self._state, self._options, self.closed = state, options, closed
        self._routing = Parts(options.progress, "routing")
        cache = options.route_cache if state.cluster is state.healthy else None
        self.planner = options.profile.planner(
            state.cluster,
            findings,
            seed=options.seed,
            stepwise=options.stepwise,
            usable=state.usable,
            cache=cache,
            exact=options.exact,
            report=self._routing.update,
        )
        fabric = Fabric(
            state.healthy, options.transport or state.healthy.transport or Transport(), self.planner.capacity
        )
        self.congestion = _CONGESTION[options.choice](fabric, options, options.backend(self.planner.capacity))
        self.backend = self.congestion.network
        # Timing needs an idle flow network. Where the run's own is not one, a twin with the same batches stands in.
        is_idle = closed and options.choice is not BackendChoice.PACKET
        self._idle = self.backend if is_idle else options.backend(self.planner.capacity)
        self._numbers = count()

    def prepare(self, specs: Sequence[CollectiveSpec]) -> list[Copies]:
        """Return each spec's prepared collectives, one for each sync group of its communicator."""
        prepared, progress, numbers = [], self._options.progress, self._numbers
        alike: defaultdict[tuple[Communicator, Op], list[Copies]] = defaultdict(list)
        for spec in specs:
            prepared.append([PreparedCollective(next(numbers), spec, own) for own in spec.communicator.sync_groups])
            if spec.size_bytes:
                alike[spec.communicator, spec.op].append(prepared[-1])
        choices: list[OneSize | ManySizes] = []
        for communicator, op in self._routing.each(alike, _pairs):
            if communicator.members.shape[1] > 1:
                choices += self._route_or_block(communicator, op, alike[communicator, op])
        self._add_batches(choices)
        for done, choice in enumerate(choices):
            progress.update("timing collectives", done / len(choices))
            if isinstance(choice, ManySizes):
                choice.time(self._idle, self.planner.capacity)
            else:
                self.congestion.consider(choice.collectives, *choice.choose(self._idle))
        self.congestion.retime()
        return prepared

    def _route_or_block(self, communicator: Communicator, op: Op, collectives: list[Copies]) -> _Choices:
        """Route collectives or, if a fault cuts a group apart, mark them so that a call of one reports the hang."""
        if (obstacle := self._state.obstacle(communicator.members)) is None:
            try:
                return self._route(communicator, op, collectives)
            except TooManyPairsError as error:
                raise error.in_groups(communicator.category) from None
            except NoPathError as error:
                if not self._state.outages:
                    raise
                row = np.isin(communicator.members, (error.source, error.target)).sum(axis=1).argmax()
                obstacle = int(row), error.cause
        for collective in (collective for copies in collectives for collective in copies):
            collective.blocked = obstacle[0], self._state.blame(obstacle[1])
        return []

    def _route(self, communicator: Communicator, op: Op, collectives: list[Copies]) -> _Choices:
        """Give the small collectives their fixed latency, and return a choice for each of the other sizes."""
        options, members, spread = self._options, communicator.members, communicator.spread
        by_size: dict[int, list[Copies]] = defaultdict(list)
        for copies in collectives:
            by_size[copies[0].spec.size_bytes].append(copies)
        calls = sum(copies[0].spec.calls for copies in collectives if copies[0].spec.size_bytes >= options.small_bytes)
        shares = None if spread is None else spread.shares(members.shape[1])
        request = CollectiveRequest(op, communicator.category, members, calls or 1, shares, communicator.parent)
        plan = self.planner.plan(request, partial(stopwatch, self.planner.capacity, backend=options.backend))
        for size in [size for size in by_size if size < options.small_bytes]:
            small_s = plan.latency_s if options.small_latency_s is None else options.small_latency_s
            for collective in (collective for copies in by_size.pop(size) for collective in copies):
                collective.algorithm, collective.isolated_s = SMALL, small_s + collective.spec.delay_s
        by_size = {size: by_size[size] for size in sorted(by_size, reverse=True)}
        is_plain = not (options.exact or self.congestion.needs_each_size)
        if len(by_size) >= _MANY_SIZES and is_plain and isinstance(plan, ArrayPlan):
            return self._as_arrays(plan, by_size, collectives[0][0].spec)
        return self._one_by_one(plan, by_size, collectives[0][0].spec)

    def _as_arrays(self, plan: ArrayPlan, by_size: dict[int, list[Copies]], spec: CollectiveSpec) -> list[ManySizes]:
        split: dict[Flows, SplitFlows] = {}
        choices, collectives = [], iter(by_size.values())
        for traffic in plan.fastest(list(by_size)):
            if traffic.flows not in split:
                split[traffic.flows] = self._split(traffic.flows, spec, traffic.delay_s)
            choices.append(ManySizes(list(islice(collectives, len(traffic.wire_sizes))), split[traffic.flows], traffic))
        return choices

    def _one_by_one(self, plan: Plan, by_size: dict[int, list[Copies]], spec: CollectiveSpec) -> list[OneSize]:
        split: dict[Flows, SplitFlows] = {}
        choices, sizes = [], list(by_size)
        for size, offered in zip(sizes, options_by_size(plan, sizes), strict=True):
            algorithms = [self.congestion.refine(traffic.flows or plan.flows, traffic) for traffic in offered]
            for flows, _ in algorithms:
                if flows not in split:
                    delay_s = np.sum([traffic.delay_s for other, traffic in algorithms if other is flows], axis=0)
                    split[flows] = self._split(flows, spec, delay_s)
            choices.append(OneSize(by_size[size], [(split[flows], traffic) for flows, traffic in algorithms]))
        return choices

    def _split(self, flows: Flows, spec: CollectiveSpec, delay_s: Floats) -> SplitFlows:
        """Split flows among the sync groups and, as a shortcut, fold those of each that are alike."""
        whole = replace(flows, legs=None)
        parts = [whole.of_groups(groups) for groups in spec.communicator.sync_groups]
        owned = [kept for _, kept in parts]
        if self.backend.can_fold_flows and not self._options.exact:
            folded = [fold_flows(part, delay_s[kept], self.planner.capacity) for part, kept in parts]
            parts = [(part, kept[member]) for (part, member), kept in zip(folded, owned, strict=True)]
        simulated, kept = [part for part, _ in parts], [own for _, own in parts]
        return SplitFlows(label=spec.label, planned=flows, whole=whole, parts=simulated, kept=kept, owned=owned)

    def _add_batches(self, choices: _Choices) -> None:
        splits = dict.fromkeys(split for choice in choices for split in choice.splits)
        parts = [(split, part) for split in splits for part in split.parts]
        all_loads = [part.loads for _, part in parts]
        if self.closed and self.backend.can_drop_links and not self._options.exact:
            known = self._ceilings(choices)
            kept = links_that_matter(all_loads, [known.get(part, np.inf) for _, part in parts], self.planner.capacity)
            all_loads = [only_links(loads, kept) for loads in all_loads]
        for (split, part), loads in zip(parts, all_loads, strict=True):
            split.batches.append(Batch(self.congestion.add(part, loads, split.label), part, loads, split.whole))
            if self._idle is not self.backend:
                self._idle.add(*loads, part.weight, part.order)

    def _ceilings(self, choices: _Choices) -> dict[Flows, Floats | float]:
        """Return the rates that each batch's flows exceed in no call. None are known if packets may set their pace."""
        highest: dict[Flows, Floats | float] = {}
        for choice in choices if self._options.choice is BackendChoice.FLOW else ():
            for part, rates in choice.ceilings():
                highest[part] = np.maximum(highest.get(part, 0.0), rates)
        return highest


def _pairs(key: tuple[Communicator, Op]) -> int:
    """Estimate how many pairs of GPUs a collective connects, which is what the time to route it depends on."""
    communicator, op = key
    groups, ranks = communicator.members.shape
    return int(groups * ranks * (ranks if op is Op.ALLTOALL or communicator.spread else 1))
