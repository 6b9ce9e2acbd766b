"""`LayerConfig`: the settings and the hardware that decide what happens inside a layer."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from operator import attrgetter

from simfront.efficiency import KernelRates, efficiency, kernel_rates
from simfront.hardware import Accelerator
from simfront.workload.choices import LoraTargets, Part, Precision, Quantization, Recompute
from simfront.workload.layers.roofline import Roofline, straggler_factor
from simfront.workload.layers.steps import HALF, SINGLE, Weights
from simfront.workload.layout import Layout
from simfront.workload.settings import LayerSettings

_layer_settings = attrgetter(*(each.name for each in fields(LayerSettings)))
_LANGUAGE_PARTS = frozenset(Part) - {Part.VISION, Part.SECOND}


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertRouting:
    """How an MoE layer's tokens are spread over the EP ranks and their hosts."""

    load: tuple[float, ...] | None = None  # of each EP rank, over the mean; None if even
    per_host: int | None = None  # if tokens cross the network once per host: the EP ranks in one
    hosts_reached: float = 0.0  # by a token, on average
    ranks_reached: float = 0.0
    capacity: float = 0.0  # if experts are padded to a fixed number of tokens: that number over their mean load

    @property
    def peak(self) -> float:
        return max(self.load or (1.0,))


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """All that a layer depends on besides its shape. The defaults are for one GPU."""

    job: LayerSettings
    gpu: Accelerator
    compute_efficiency: float = 1.0  # the cluster's measured speed, over the modelled one
    layout: Layout = field(default_factory=Layout)  # Layers depend only on its tp, cp, ep and etp.
    routing: ExpertRouting = field(default_factory=ExpertRouting)
    defers_weights: bool = False  # the schedule runs weight gradients in passes of their own
    shares_embedding: bool = True  # a tied output layer is on the embedding's stage, and needs no copy of its own
    measured_s: Mapping[str, float] = field(default_factory=dict)  # forward times by part, in place of the roofline's
    measured_rates: Mapping[str, KernelRates] = field(default_factory=dict)  # by kind, in place of the chip's

    @cached_property
    def value_bytes(self) -> int:
        """The size of an activation, and of a weight that is not narrowed."""
        return int(self.job.wide.value_bytes)

    @cached_property
    def narrows(self) -> bool:
        """Whether the linear layers' GEMMs are in 8 or 4 bits."""
        return self.job.precision.is_narrow

    @cached_property
    def quantized(self) -> bool:
        return self.job.quantization is not Quantization.NONE

    @cached_property
    def narrow_bytes(self) -> float:
        """The size of a linear layer's weight, as its GEMM reads it."""
        return self.job.quantization.value_bytes or self.job.precision.value_bytes

    def stored_bytes(self, weights: Weights) -> float:
        """Return the size of some weights. Training in 8 or 4 bits makes its narrow copies from wide ones."""
        narrow = weights.narrow if self.quantized or not self.job.trains else 0
        return self.value_bytes * (weights.held - narrow) + self.narrow_bytes * narrow

    @cached_property
    def gradient_bytes(self) -> int:
        return SINGLE if self.job.grad_precision is Precision.FP32 else HALF

    @cached_property
    def recomputed(self) -> frozenset[Recompute]:
        """What the backward pass recomputes, with the modules that a policy implies."""
        chosen = {Recompute.ATTENTION if each is Recompute.SELECTIVE else each for each in self.job.recompute}
        if Recompute.PER_OP in chosen:
            chosen |= {Recompute.NORM, Recompute.ACTIVATION}
        return frozenset(chosen - {Recompute.NONE})

    @cached_property
    def frozen(self) -> frozenset[Part]:
        """The parts whose own weights get no gradients."""
        if self.job.lora_rank or not self.job.trains:
            return frozenset(Part)
        parts = frozenset(self.job.freeze)
        if Part.LANGUAGE in parts:
            parts |= _LANGUAGE_PARTS
        return parts | {Part.ROUTER} if Part.EXPERTS in parts else parts

    @cached_property
    def adapted(self) -> tuple[Part, ...]:
        """The parts that have LoRA adapters."""
        if not self.job.lora_rank:
            return ()
        only_attention = self.job.lora_targets is LoraTargets.ATTENTION
        return (Part.ATTENTION,) if only_attention else (Part.ATTENTION, Part.MLP, Part.EXPERTS)

    @cached_property
    def roofline(self) -> Roofline:
        constants = efficiency(self.gpu, self.job.software)
        if self.job.fused_loss and constants.liger_passes:
            constants = replace(constants, elementwise_passes=constants.liger_passes, norm_bytes=0, fused_gate=True)
        slowdown = straggler_factor(self.job.gpus, constants.speed_spread) / self.compute_efficiency
        rates = {**kernel_rates(constants.kernels), **self.measured_rates}
        return Roofline(self.gpu, constants, rates, self.job.wide, slowdown)

    def cache_key(self) -> Hashable:
        """Return a value that is equal for two configs only if they give the same layers."""
        layout = self.layout
        reduced = {
            "job": _layer_settings(self.job),
            "layout": (layout.tp, layout.cp, layout.ep, layout.etp),
            "measured_s": tuple(self.measured_s.items()),
            "measured_rates": tuple(self.measured_rates.items()),
        }
        return tuple(reduced.get(each.name, getattr(self, each.name)) for each in fields(self))
