"""The defaults of a job's settings, and the rules for when a setting has no effect."""

from typing import Any

from simfront.efficiency import efficiency, software_traits
from simfront.hardware import Accelerator
from simfront.workload.choices import (
    CpMode,
    Dispatch,
    JobPhase,
    LoraTargets,
    Precision,
    Quantization,
    Recompute,
    Software,
)
from simfront.workload.job import SETTINGS, Job, given
from simfront.workload.model_names import quantization_named
from simfront.workload.models import Shape
from simfront.workload.schedules import BY_NAME, schedule_named
from simfront.workload.settings import JobSettings
from simfront.workload.values import AXES

_BUCKET, _BUCKET_PER_RANK = 40_000_000, 1_000_000  # Megatron-Core's
_FULL_WIDTH = (Precision.FP32, Precision.TF32)
_TRAINING_ONLY = (
    *("schedule", "offload", "overlap_dp", "bucket", "overlap_ep", "recompute", "grad_precision", "dropout"),
    *("freeze", "lora_rank", "lora_targets", "fused_loss", "mtp_layers", "master_weights"),
)
_PLAIN_DEFAULTS: dict[str, Any] = {  # those that depend on nothing else
    **{setting.name: setting.default for setting in SETTINGS if setting.default is not None},
    "phase": JobPhase.TRAIN,
    "software": Software.MEGATRON,
    "schedule": schedule_named(None).name,
    "cp_mode": CpMode.RING,
    "order": "-".join(AXES),
    "recompute": Recompute.NONE,
    "flash_attention": True,
    "lora_targets": LoraTargets.ALL,
}


def with_defaults(job: Job, shape: Shape, gpu: Accelerator) -> JobSettings:
    """Return a job's settings, less those that have no effect, with every default filled in. It must have `gpus`."""
    return JobSettings.of(effective_values(job, shape, gpu))


def effective_values(job: Job, shape: Shape, gpu: Accelerator) -> dict[str, Any]:
    """Return what `with_defaults` does, as keywords of Job."""
    ignored = without_effect(job, shape)
    values = _PLAIN_DEFAULTS | {name: value for name, value in given(job).items() if name not in ignored}
    stack, phase, schedule, dp = shape.stack, values["phase"], BY_NAME[values["schedule"]], _data_parallel(job)
    precision = job.precision or (Precision.BF16 if gpu.has_bf16 else Precision.FP16)
    software, zero = efficiency(gpu, values["software"]), values["zero"]
    exchanges = zero > 0 or (dp * job.cp > 1 and phase == JobPhase.TRAIN)
    overlap_dp = values.get("overlap_dp", exchanges and zero >= software.overlaps_from_zero)
    trains_experts = stack.experts > 0 and phase == JobPhase.TRAIN
    narrow, frozen = Precision(precision).is_narrow, phase != JobPhase.TRAIN or "lora_rank" in values
    wide = Precision.BF16 if narrow else precision
    needs_masters = software.master_weights or zero > 0 or "lora_rank" in values or values.get("offload", False)
    half_gradients = wide == Precision.FP16 or (software.half_gradients and wide == Precision.BF16)
    dependent_defaults = {
        "seq": shape.seq,
        "global_batch": dp * job.micro_batch * job.pp * schedule.directions,
        "image_tokens": values.get("seq", shape.seq) // 4 if shape.vision and phase != JobPhase.DECODE else 0,
        "sequence_parallel": job.tp > 1 and (trains_experts or values.get("overlap_tp", False)),
        "etp": job.tp,
        "dispatch": Dispatch.DEEPEP if stack.node_limit else Dispatch.ALLTOALL,
        "zero_group": dp * job.cp,
        "overlap_dp": overlap_dp,
        "overlap_gather": overlap_dp and (not zero or zero >= software.prefetches_from_zero),
        "bucket": software.bucket or max(_BUCKET, _BUCKET_PER_RANK * dp * job.cp),
        "overlap_ep": schedule.pairs_by_default and job.ep > 1,
        "precision": precision,
        "kv_precision": Precision.FP32 if wide in _FULL_WIDTH else wide,
        "quantization": quantization_named(job.model) if job.model and frozen and not narrow else Quantization.NONE,
        "master_weights": needs_masters and precision not in _FULL_WIDTH,
        "cuda_graphs": phase != JobPhase.TRAIN,
        "grad_precision": wide if half_gradients else Precision.FP32,
        "fused_loss": software.fused_loss,
    }
    return dependent_defaults | values


def _data_parallel(job: Job) -> int:
    return max((job.gpus or 1) // (job.tp * job.pp * job.cp), 1)


def without_effect(job: Job, shape: Shape) -> dict[str, str]:
    """Return the settings that the job gives and that change nothing, each with the reason."""
    stack, asked, schedule = shape.stack, given(job), schedule_named(job.schedule)
    alone = _data_parallel(job) * job.cp == 1 and (job.etp or job.tp) * job.ep >= job.tp
    software = software_traits(job.software or Software.MEGATRON)
    overlaps = asked.get("overlap_dp", job.zero >= software["overlaps_from_zero"])
    gathers = asked.get("overlap_gather", overlaps and job.zero >= software["prefetches_from_zero"])
    forward_only = job.phase not in (None, JobPhase.TRAIN)
    only_expert_ffn = stack.all_have_experts and stack.expert_ffn > 0
    reasons = [
        (forward_only, "a forward step has no gradients", _TRAINING_ONLY),
        (forward_only and job.zero < 3, "a forward step has no gradients", ("zero",)),
        (not forward_only, "training keeps no KV cache", ("kv_precision",)),
        (job.precision in _FULL_WIDTH, "the weights are in FP32 already", ("master_weights", "grad_precision")),
        (job.tp == 1, "there is one TP rank", ("sequence_parallel", "overlap_tp")),
        (job.pp == 1, "there is one pipeline stage", ("vpp", "balance_layers")),
        (bool(job.chunk_layers), "--chunk-layers gives the split", ("balance_layers",)),
        (job.pp == 1 and schedule.directions == 1, "there is one pipeline stage", ("schedule",)),
        (job.cp == 1, "there is one CP rank", ("cp_mode",)),
        (not stack.experts, "the model has no experts", ("etp", "top_k", "expert_ffn", "shared_ffn", "dense_layers")),
        (not stack.experts, "the model has no experts", ("expert_capacity",)),
        (bool(job.expert_capacity), "every expert is padded to its capacity", ("expert_skew", "routing_seed")),
        (only_expert_ffn, "every layer has experts, whose width is --expert-ffn", ("ffn",)),
        (job.ep == 1, "there is one EP rank", ("dispatch", "expert_skew", "routing_seed", "overlap_ep", "node_limit")),
        (job.dispatch == Dispatch.ALLTOALL, "alltoall sends a copy per expert, wherever it is", ("node_limit",)),
        (job.ep == 1 or not stack.node_limit, "no limit holds a token to some ranks", ("expert_groups",)),
        (job.dispatch == Dispatch.ALLTOALL, "alltoall sends a copy per expert, wherever it is", ("expert_groups",)),
        (not job.expert_skew, "the experts' loads are even", ("routing_seed",)),
        (not schedule.can_pair, "this schedule runs no two passes together", ("overlap_ep",)),
        (alone, "there is one DP rank", ("zero", "overlap_dp", "overlap_gather", "bucket")),
        (job.zero < (3 if forward_only else 1), "nothing is sharded", ("zero_group", "overlap_gather")),
        (job.zero == 3, "ZeRO 3 sends a layer at a time", ("bucket",)),
        (job.zero < 2 and not overlaps and not (job.zero and gathers), "nothing is overlapped", ("bucket",)),
        (bool(job.offload), "the optimizer on the host is in FP32", ("master_weights",)),
        (not job.lora_rank, "there is no --lora-rank", ("lora_targets",)),
        (bool(job.lora_rank), "LoRA freezes the whole model already", ("freeze",)),
        (not stack.kv_rank, "the attention is not latent", ("q_rank", "rope_dim")),
        (bool(stack.kv_rank), "latent attention has keys for every head", ("kv_heads",)),
        (not shape.vision, "the model has no vision tower", ("image_tokens",)),
        (job.phase == JobPhase.DECODE, "a decode step reads no image", ("image_tokens",)),
    ]
    ignored: dict[str, str] = {}
    for holds, reason, names in reasons:
        if holds and not asked.keys().isdisjoint(names):
            ignored |= {name: reason for name in names if name in asked and name not in ignored}
    return ignored
