"""The plans that can be simulated, but that a framework refuses to run.

`run` warns of a rule that a job breaks, the search avoids it, and the writers of launch files refuse the job.
benchmarks/megatron_parser.py checks Megatron-LM's against its release 0.19. torchtitan's are those of release 0.2.2.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from simfront.diagnostics import Findings, Severity
from simfront.hardware import Accelerator
from simfront.workload.choices import CpMode, Dispatch, Precision, Recompute, Software
from simfront.workload.job import file_of, lines_of
from simfront.workload.schedules.one_f_one_b import OneFOneB
from simfront.workload.settings import JobSettings

if TYPE_CHECKING:
    from simfront.workload.plan.resolve import ResolvedJob

FRAMEWORKS = {Software.MEGATRON: "Megatron-LM", Software.TORCHTITAN: "torchtitan"}


class LaunchRule(NamedTuple):
    name: str
    demand: str  # what the framework does, as a sentence without its subject
    remedy: str
    fields: tuple[str, ...]  # the settings of which one must change
    is_broken: Callable[[JobSettings, "ResolvedJob"], object]

    def message(self, resolved: "ResolvedJob") -> str:
        return f"the plan breaks the rule {self.name}: {FRAMEWORKS[resolved.settings.software]} {self.demand}"


def needs_one_connection(tp: int, cp: int, gpu: Accelerator) -> bool:
    """Return whether Megatron-LM needs one queue to the GPU, for a collective to start before the GEMM beside it."""
    return tp * cp > 1 and gpu.architecture != "blackwell"


def _pairs_in_1f1b(job: JobSettings) -> bool:
    return job.overlap_ep and job.schedule is OneFOneB


def _uses_deepep(job: JobSettings) -> bool:
    return job.ep > 1 and job.dispatch is Dispatch.DEEPEP


def _recomputes_experts(job: JobSettings) -> bool:
    return Recompute.FULL in job.recompute or Recompute.MLP in job.recompute


_RULES = {
    Software.MEGATRON: (
        LaunchRule(
            "gather-overlap",
            "prefetches weights only if it also overlaps the gradients' reduction",
            "pass --overlap-dp, or --no-overlap-gather",
            ("overlap_gather", "overlap_dp"),
            lambda job, _: job.trains and job.overlap_gather and not job.overlap_dp,
        ),
        LaunchRule(
            "whole-rounds",
            "interleaves only if pp divides the number of micro-batches",
            "change the global batch, or use --vpp 1",
            ("vpp", "pp", "micro_batch", "global_batch"),
            lambda job, resolved: job.vpp > 1 and resolved.schedule.micro_batches % job.pp,
        ),
        LaunchRule(
            "cp-halves",
            "needs a sequence that is a multiple of 2 x cp",
            "change --seq or --cp",
            ("seq", "cp"),
            lambda job, _: job.cp > 1 and job.seq % (2 * job.cp),
        ),
        LaunchRule(
            "ep-overlap-interleaved",
            "overlaps the experts' all-to-all in a pipeline only if that is interleaved",
            "use --vpp 2 or more, or --no-overlap-ep",
            ("overlap_ep", "vpp", "pp"),
            lambda job, _: _pairs_in_1f1b(job) and job.pp > 1 and job.vpp == 1,
        ),
        LaunchRule(
            "ep-overlap-recomputed",
            "does not overlap the all-to-all of experts that it recomputes",
            "use --recompute norm,activation, or --no-overlap-ep",
            ("overlap_ep", "recompute"),
            lambda job, _: _pairs_in_1f1b(job) and _recomputes_experts(job),
        ),
        LaunchRule(
            "ep-overlap-mtp",
            "overlaps the experts' all-to-all with at most one multi-token-prediction layer",
            "pass --no-overlap-ep",
            ("overlap_ep", "mtp_layers"),
            lambda job, resolved: _pairs_in_1f1b(job) and resolved.shape.mtp_layers > 1,
        ),
        LaunchRule(
            "mtp-positions",
            "has no multi-token prediction with learned positions",
            "pass --positions 0",
            ("mtp_layers", "positions"),
            lambda _, resolved: resolved.shape.mtp_layers and resolved.shape.positions,
        ),
        LaunchRule(
            "deepep-capacity",
            "does not pad experts to a capacity under DeepEP",
            "use --dispatch alltoall, or leave out --expert-capacity",
            ("dispatch", "expert_capacity"),
            lambda job, _: job.dispatch is Dispatch.DEEPEP and job.ep > 1 and job.expert_capacity,
        ),
        LaunchRule(
            "expert-bias",
            "does not split experts that have biases",
            "use --etp 1, or --bias none",
            ("etp", "tp", "bias"),
            lambda job, resolved: resolved.shape.stack.experts and resolved.shape.stack.bias == "all" and job.etp > 1,
        ),
        LaunchRule(
            "experts-sequence-parallel",
            "trains experts under TP only with sequence parallelism",
            "pass --sequence-parallel",
            ("sequence_parallel", "tp"),
            lambda job, resolved: (
                resolved.shape.stack.experts and job.trains and job.tp > 1 and not job.sequence_parallel
            ),
        ),
        LaunchRule(
            "expert-order",
            "puts dp after pp in the order of ranks only if the experts have the same dp as the other weights",
            "leave out --order",
            ("order", "ep", "etp", "pp"),
            lambda job, resolved: (
                resolved.shape.stack.experts
                and job.pp > 1
                and job.order[-1] == "dp"
                and job.etp * job.ep != job.tp * job.cp
            ),
        ),
        LaunchRule(
            "fused-loss",
            "has disabled the in-place fused loss, unless it is release 0.21 with Transformer Engine 2.19 or later",
            "pass --no-fused-loss",
            ("fused_loss",),
            lambda job, _: job.trains and job.fused_loss,
        ),
    ),
    Software.TORCHTITAN: (
        LaunchRule(
            "fsdp-only",
            "shards as ZeRO 2 or 3 does, and replicates plainly only if there is no other parallelism",
            "use --zero 2 or 3",
            ("zero",),
            lambda job, _: job.zero == 1 or (not job.zero and job.dp * job.cp > 1 and job.dp // job.ep != job.gpus),
        ),
        LaunchRule(
            "tp-sequence-parallel",
            "always joins sequence parallelism to TP",
            "pass --sequence-parallel",
            ("sequence_parallel", "tp"),
            lambda job, _: job.tp > 1 and not job.sequence_parallel,
        ),
        LaunchRule(
            "etp-all-or-none",
            "splits an expert over all the TP ranks or over none",
            "use --etp 1, or make it equal to tp",
            ("etp", "tp"),
            lambda job, _: job.etp != job.tp and (job.etp > 1 or job.ep == 1),
        ),
        LaunchRule(
            "equal-chunks",
            "gives fewer layers only to the first and the last chunk, unless each chunk's modules are listed",
            "choose the split with --chunk-layers, or change --pp or --vpp",
            ("chunk_layers", "pp", "vpp"),
            lambda _, resolved: any(count < max(resolved.split) for count in resolved.split[1:-1]),
        ),
        LaunchRule(
            "ring-only",
            "has no all-to-all context parallelism",
            "use --cp-mode ring",
            ("cp_mode", "cp"),
            lambda job, _: job.cp_mode is CpMode.ALLTOALL,
        ),
        LaunchRule(
            "bf16-only",
            "does not train in FP16",
            "use --precision bf16",
            ("precision",),
            lambda job, _: job.precision is Precision.FP16,
        ),
        LaunchRule(
            "sequence-pieces",
            "needs a sequence that is a multiple of 2 x tp x cp",
            "change --seq, --tp or --cp",
            ("seq", "tp", "cp"),
            lambda job, _: job.seq % (2 * job.tp * job.cp),
        ),
        LaunchRule(
            "deepep-whole-experts",
            "cannot use DeepEP with experts that are split",
            "use --etp 1, or --dispatch alltoall",
            ("etp", "dispatch"),
            lambda job, _: _uses_deepep(job) and job.etp > 1,
        ),
        LaunchRule(  # Of its models, only DeepSeek's have latent attention,
            "deepseek-limits",
            "runs DeepSeek's models without context parallelism, and in FP8 without TP",
            "use --cp 1, and --tp 1 or --precision bf16",
            ("cp", "tp", "precision"),
            lambda job, resolved: (
                resolved.shape.stack.kv_rank and (job.cp > 1 or (job.precision.is_narrow and job.tp > 1))
            ),
        ),
        LaunchRule(  # and only Qwen3's have norms on the queries and keys.
            "qwen3-limits",
            "runs Qwen3's models without a pipeline, and without DeepEP",
            "use --pp 1 and --dispatch alltoall",
            ("pp", "dispatch"),
            lambda job, resolved: resolved.shape.stack.qk_norm and (job.pp > 1 or _uses_deepep(job)),
        ),
    ),
}


def broken_rules(resolved: "ResolvedJob") -> list[LaunchRule]:
    """Return the rules of the job's framework that it breaks."""
    job = resolved.settings
    return [rule for rule in _RULES.get(job.software, ()) if rule.is_broken(job, resolved)]


def report_broken_rules(resolved: "ResolvedJob", severity: Severity, findings: Findings) -> None:
    found = Findings(file_of(resolved.asked))
    for rule in broken_rules(resolved):
        lines = lines_of(resolved.asked, *rule.fields)
        found.add(severity, "would-not-launch", rule.message(resolved), rule.remedy, lines)
    findings.absorb(found.diagnostics())
