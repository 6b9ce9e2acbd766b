"""The part of preparing and starting collectives that depends on the choice of back end. By default, all are flows."""

import math
from collections.abc import Sequence

from simfront.cluster.routing.router import Loads
from simfront.collectives.base import Flows, Traffic
from simfront.engine.backends.base import Backend
from simfront.engine.backends.packet.fabric import Fabric
from simfront.engine.congestion.demand import Demand, crowded_ports
from simfront.engine.congestion.log import CongestionLog, Reason, Verdict
from simfront.engine.options import BackendChoice, EngineOptions
from simfront.engine.prepared import PreparedCollective
from simfront.units import format_time

Copies = list[PreparedCollective]  # of one spec: one for each sync group

_PACKETS_PER_S = 2e6  # roughly, on one core
_LONG_RUN_S = 30


class FlowsOnly:
    """Runs everything as flows, in one state of the cluster. If that states its transport, finds where queues form."""

    def __init__(self, fabric: Fabric, options: EngineOptions, flow_network: Backend) -> None:
        self.network = flow_network
        self._fabric, self._options = fabric, options
        self._is_transport_stated = fabric.transport is fabric.cluster.transport
        self._verdicts: list[Verdict] = []
        self._packets, self._expected_packets = 0, 0.0

    @property
    def needs_each_size(self) -> bool:
        """Whether `refine` or `consider` does anything."""
        return self._options.choice is not BackendChoice.FLOW or self._is_transport_stated

    def refine(self, flows: Flows, traffic: Traffic) -> tuple[Flows, Traffic]:
        """Return a call in the detail that `network` needs."""
        return flows, traffic

    def add(self, flows: Flows, loads: Loads, label: str) -> int:
        """Add a batch to `network`. `label` says in words whose it is."""
        return self.network.add(*loads, flows.weight, flows.order)

    def consider(self, collectives: Sequence[Copies], flows: Flows, traffic: Traffic) -> None:
        """Hear of collectives of one size on one communicator, which have been timed as flows."""
        if self._is_transport_stated:
            ports = crowded_ports([Demand.of(flows, traffic, self._fabric)], self._fabric)
            self._judge(collectives, Reason.ASKED, port=int(ports[0]) if len(ports) else None)

    def retime(self) -> None:
        """Correct the times of the collectives that were considered since the last time."""

    def note_start(self, collective: PreparedCollective, now_s: float, share: float) -> None:
        """Hear that a share of a call has been put on `network`."""

    def stop(self) -> None:
        """Leave `network` idle, since its calls go on elsewhere."""
        while self.network.advance(math.inf):
            pass

    def log(self, *, counts_starts: bool) -> CongestionLog:
        """With `counts_starts`, the totals cover the calls that were started here, and not all of an iteration's."""
        choice, transport = self._options.choice, self._fabric.transport
        return CongestionLog(backend=choice, transport=transport, verdicts=self._verdicts, packets=self._packets)

    def _judge(
        self, collectives: Sequence[Copies], reason: Reason, draws_s: Sequence[float] = (), port: int | None = None
    ) -> None:
        for copies in collectives:
            spec = copies[0].spec
            flow_s = max(each.isolated_s for each in copies) - spec.delay_s
            self._verdicts.append(Verdict(spec, reason, flow_s, draws_s, port))

    def _expect(self, packets: float) -> None:
        self._expected_packets += packets
        if (time_s := packets / _PACKETS_PER_S) > _LONG_RUN_S and not self._options.draw:
            self._options.progress.say(
                f"sending about {packets:.1e} packets, which takes roughly {_rough_time(time_s)}; "
                f"--backend {'flow' if self._options.choice == 'auto' else 'auto'} is quicker"
            )

    def _tick(self, packets: int) -> None:
        self._packets += packets
        self._options.progress.update("sending packets", min(self._packets / max(self._expected_packets, 1), 1))


def _rough_time(time_s: float) -> str:
    for unit, length_s in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if time_s >= 2 * length_s:
            return f"{time_s / length_s:,.0f} {unit}"
    return format_time(round(time_s, -1))
