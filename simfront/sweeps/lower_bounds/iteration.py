"""Lower bounds on an iteration's time, which cost far less than simulating it."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from cachetools import LRUCache

from simfront.sweeps.lower_bounds.collectives import CollectiveBounds
from simfront.sweeps.lower_bounds.longest_path import LongestPath
from simfront.workload.layers.model import NamedLayer
from simfront.workload.layers.steps import Layer, Step
from simfront.workload.layout import Layout
from simfront.workload.plan.resolve import ResolvedJob
from simfront.workload.program.from_job import condensed_program

_ROUNDING = 1e-9
_LAYERS_KEPT = 4096
_MOST_PASSES = 50_000  # With more, following them all takes longer than a simulation, which skips the repeats.


class _LayerTimes(NamedTuple):
    forward_s: float = 0.0
    backward_s: float = 0.0
    background_s: float = 0.0  # on the stream of the experts' all-to-all


class IterationBounds:
    """Bounds the iterations of jobs on one cluster."""

    def __init__(self, collectives: CollectiveBounds) -> None:
        self.collectives = collectives
        self._layers: LRUCache[tuple[Layer, Layout, bool], _LayerTimes] = LRUCache(_LAYERS_KEPT)

    def rough_s(self, resolved: ResolvedJob, *, timed: bool) -> float:
        """Return a bound that counts only the layers. If `timed`, it uses the collectives' closer bounds.

        A stage must wait for the first forward pass to reach it, and then does all its passes one after another. Each
        takes its compute, and the least time of every collective that it waits for. Then the last backward pass must
        reach stage 0.
        """
        if not self.collectives.runs_the_job:
            return 0.0
        schedule, known = resolved.schedule, dict[Layer, _LayerTimes]()

        def total(layers: Iterable[NamedLayer]) -> _LayerTimes:
            forward_s = backward_s = background_s = 0.0
            for _, layer in layers:
                times = known.get(layer) or known.setdefault(layer, self._layer(resolved, layer, timed))
                forward_s += times.forward_s
                backward_s += times.backward_s
                background_s += times.background_s
            return _LayerTimes(forward_s, backward_s, background_s)

        stages = [resolved.chunks(stage) for stage in range(schedule.stages)]
        firsts = [total(chunks[0]) for chunks in stages]
        reach_s = list(accumulate((first.forward_s for first in firsts), initial=0.0))
        drains = not schedule.defers_weights  # so that a stage's last pass has a result which the stages before await
        drain_s = list(accumulate((first.backward_s if drains else 0.0 for first in firsts), initial=0.0))
        bound_s = 0.0
        for stage, chunks in enumerate(stages):
            forward_s, backward_s, background_s = total(named for chunk in chunks for named in chunk)
            # A stage starts with the earliest of its parts, which under DualPipe may be that of the other copy.
            start_s = reach_s[min(stage, schedule.part(stage, schedule.chunks - 1))]
            passes_s = schedule.passes_per_chunk * max(forward_s + backward_s, background_s)
            bound_s = max(bound_s, start_s + passes_s + drain_s[stage])
        return bound_s * (1 - _ROUNDING)

    def close_s(self, resolved: ResolvedJob) -> float:
        """Return a bound that follows the whole schedule, or 0 if that is not worth it. It takes far longer."""
        schedule = resolved.schedule
        if not self.collectives.runs_the_job or 2 * schedule.parts * schedule.micro_batches > _MOST_PASSES:
            return 0.0
        return LongestPath(condensed_program(resolved), self.collectives).time_s() * (1 - _ROUNDING)

    def _layer(self, resolved: ResolvedJob, layer: Layer, timed: bool) -> _LayerTimes:
        layout = resolved.layout
        if (times := self._layers.get((layer, layout, timed))) is None:
            forward_s, behind_forward_s = self._steps_s(layer.forward, layout, timed)
            backward_s, behind_backward_s = self._steps_s(
                layer.backward if resolved.settings.trains else (), layout, timed
            )
            times = _LayerTimes(forward_s, backward_s, behind_forward_s + behind_backward_s)
            self._layers[layer, layout, timed] = times
        return times

    def _steps_s(self, steps: tuple[Step, ...], layout: Layout, timed: bool) -> tuple[float, float]:
        """Return the time that a rank spends on some steps, and the time that they take in the background."""
        own_s = background_s = 0.0
        bound = self.collectives.close if timed else self.collectives.rough
        for step in steps:
            own_s += step.cost.time_s
            if message := step.message:
                call_s = bound(message.op, message.group, message.spread, message.size.bytes, layout)
                if message.stream is None:
                    own_s += max(call_s.time_s - step.cover * step.cost.time_s, 0.0)
                else:
                    background_s += call_s.time_s
        return own_s, background_s
