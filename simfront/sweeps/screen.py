"""Screening a job without simulating it: whether it is valid, how much memory it needs, and what a search chooses."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from cachetools import LRUCache

from simfront.diagnostics import Findings, SimfrontError, input_error
from simfront.hardware import Accelerator
from simfront.ops import Group
from simfront.sweeps.axes import Point
from simfront.sweeps.layouts import OpenChoices
from simfront.sweeps.lower_bounds.collectives import CollectiveBounds
from simfront.sweeps.space import WorkItem
from simfront.sweeps.stage_balance import StageBalance
from simfront.workload.job import Job
from simfront.workload.plan.defaults import with_defaults
from simfront.workload.plan.launch_rules import broken_rules
from simfront.workload.plan.memory import is_tight, stage_memory
from simfront.workload.plan.resolve import JobContext, ResolvedJob, accelerators_of, resolve
from simfront.workload.plan.rules import violations
from simfront.workload.plan.shape import shape_of
from simfront.workload.program.data_parallel import transfer_size
from simfront.workload.program.model import StageMemory

_LAYERS_AND_SCHEDULES_KEPT = 4096
_LAYOUTS_KEPT = 64
# The settings in which a layout's variants differ, with their plain values. No other value saves much memory.
_PLAIN = {"vpp": 1, "overlap_ep": False, "schedule": "1f1b"}


class Sized(NamedTuple):
    """A job with its memory."""

    resolved: ResolvedJob
    chosen: Point  # the settings that the screen chose
    memory: tuple[StageMemory, ...]  # of the stages that may be the fullest
    gpus: tuple[Accelerator, ...]  # of those stages
    headroom_bytes: int | None  # in place of the expected reserve

    @property
    def fullest(self) -> StageMemory:
        return self.memory[self._fullest_at]

    @property
    def gpu(self) -> Accelerator:
        """The fullest stage's accelerator."""
        return self.gpus[self._fullest_at]

    @property
    def _fullest_at(self) -> int:
        return max(
            range(len(self.gpus)), key=lambda at: self.needed_bytes(self.memory[at]) - self.gpus[at].memory_bytes
        )

    def needed_bytes(self, stage: StageMemory) -> int:
        return stage.device_bytes if self.headroom_bytes is None else stage.total_bytes + self.headroom_bytes

    @property
    def excess_bytes(self) -> int:
        """How much more it needs than the device has; 0 if it fits."""
        return max(self.needed_bytes(self.fullest) - self.gpu.memory_bytes, 0)

    @property
    def is_tight(self) -> bool:
        """Whether it fits only just, where the user has not said how much headroom is enough."""
        return self.headroom_bytes is None and not self.excess_bytes and is_tight(self.fullest, self.gpu)


class Screen:
    """Resolves and sizes a sweep's jobs. Those that differ only in their pipeline or sharding share their layers."""

    def __init__(self) -> None:
        self._cache: LRUCache[Hashable, Any] = LRUCache(_LAYERS_AND_SCHEDULES_KEPT)
        self._layouts: LRUCache[Hashable, tuple[Sized, StageBalance]] = LRUCache(_LAYOUTS_KEPT)
        self._seen_invalid = False

    def resolve(self, item: WorkItem, chosen: Point) -> ResolvedJob:
        """Resolve a point, or raise SimfrontError. A search must not choose what its framework would refuse."""
        settings: Point = {"gpus": item.inputs.context.gpus, **item.settings, **chosen}
        resolved = self._resolve(Job(**settings), item.inputs.context)
        for rule in broken_rules(resolved) if item.choices.searched else ():
            if any(name in item.choices.searched for name in rule.fields):
                raise input_error("would-not-launch", rule.message(resolved), rule.remedy)
        return resolved

    def outline(self, item: WorkItem, collectives: CollectiveBounds) -> tuple[Sized, Point]:
        """Size the plain form of a searched point's layout, and return it with the choices that the point starts from.

        That form is neither interleaved nor uneven, so the many variants of a layout share one sizing.
        """
        searched, recomputations, chunks, balances = item.choices
        settings = {name: value for name, value in item.settings.items() if not (name in _PLAIN and name in searched)}
        if (key := (item.inputs.digest, recomputations, *settings.items())) not in self._layouts:
            plain = self.size(item._replace(settings=settings, choices=OpenChoices(recomputations=recomputations)))
            self._layouts[key] = plain, StageBalance(plain.resolved.model)
        plain, balance = self._layouts[key]
        chosen, layout = dict(plain.chosen), plain.resolved.layout
        if plain.excess_bytes:
            return plain, chosen
        if chunks:
            # Of a micro-batch's two transfers about one is hidden, unless they compete with the experts for the NICs.
            exposed = 2 if layout.size(Group.EP_TP) > plain.resolved.gpus_per_host and layout.ep > 1 else 1
            transfer_s = exposed * collectives.transfer_s(transfer_size(plain.resolved).bytes, layout)
            chosen["vpp"] = balance.best_chunks(chunks, layout.pp, plain.resolved.schedule.micro_batches * transfer_s)
        if balances and plain.resolved.other_configs:  # The stages differ in their accelerators too.
            with suppress(SimfrontError):  # Sizing the point reports what is wrong with it.
                chosen["chunk_layers"] = self.resolve(item, chosen | {"balance_layers": True}).split
        elif balances and (split := balance.split(layout.pp, chosen.get("vpp") or item.settings.get("vpp", 1))):
            chosen["chunk_layers"] = split
        return plain, chosen

    def size(self, item: WorkItem) -> Sized:
        """Size a point. If its recomputation is open, choose the least that fits, from the one that it has on."""
        options, sized = item.choices.recomputations, None
        first = options.index(item.settings["recompute"]) if options and "recompute" in item.settings else 0
        has_cheap_step = any(option and option.startswith("norm") for option in options)
        for chosen in [{"recompute": option} for option in options[first:]] or [{}]:
            try:
                resolved = self.resolve(item, chosen)
            except SimfrontError:
                if sized is None:
                    raise
                break
            stages = _representative_stages(resolved)
            memory = tuple(stage_memory(resolved, stage) for stage in stages)
            gpus = tuple(resolved.config_of(stage).gpu for stage in stages)
            sized = Sized(resolved, chosen, memory, gpus, item.inputs.headroom_bytes)
            if has_cheap_step and chosen["recompute"] == "none" and sized.is_tight:
                continue  # Recomputing the norms makes room for next to no time.
            if not 0 < sized.excess_bytes < sized.fullest.activations_bytes + sized.fullest.reserve_bytes:
                break  # It fits, or no recomputation would help.
        assert sized is not None
        return sized

    def _resolve(self, job: Job, context: JobContext) -> ResolvedJob:
        """`resolve` is slow to refuse, since it searches for plans that work. After one refusal, check the rules."""
        if not self._seen_invalid:
            try:
                return resolve(job, context, self._cache)
            except SimfrontError:
                self._seen_invalid = True
        shape = shape_of(job, context.shape, Findings())
        if len(runs := accelerators_of(job, context, findings := Findings())) == 1 and not findings.failed:
            settings = with_defaults(replace(job, gpus=job.gpus or context.gpus), shape, runs[0].gpu)
            for violation in violations(settings, shape, runs[0].gpu):
                raise input_error(violation.code, violation.message, violation.help)
        return resolve(job, context, self._cache)


def is_variant(item: WorkItem) -> bool:
    """Return whether a searched point is other than the plain form of its layout."""
    return any(
        item.settings.get(name, plain) != plain for name, plain in _PLAIN.items() if name in item.choices.searched
    )


def _representative_stages(resolved: ResolvedJob) -> list[int]:
    """Return the first and the last of each set of stages that have the same layers.

    What a stage holds changes evenly from one to the next.
    """
    alike: dict[tuple[object, ...], list[int]] = {}
    for stage in range(resolved.layout.pp):
        layers = tuple(tuple(layer for _, layer in chunk) for chunk in resolved.chunks(stage))
        alike.setdefault(layers, []).append(stage)
    return sorted({stages[end] for stages in alike.values() for end in (0, -1)})
