"""The rules that a parallel plan must obey, and the search for the nearest plans that obey them."""

from collections import deque
from collections.abc import Callable, Iterator
from math import gcd
from typing import Any, NamedTuple

from simfront import limits
from simfront.diagnostics.phrases import plural
from simfront.hardware import Accelerator
from simfront.workload.choices import CpMode, Precision, Quantization
from simfront.workload.layers.roofline import peak_flops_per_s
from simfront.workload.layout import divisors, neighbours
from simfront.workload.models import Shape, Stack
from simfront.workload.schedules.one_f_one_b import OneFOneB
from simfront.workload.settings import JobSettings

Change = dict[str, Any]
_PLANS_OFFERED, _PLANS_TRIED = 3, 300
_USE_1F1B = {"schedule": OneFOneB.name}


class Violation(NamedTuple):
    """A rule that a plan breaks, with the changes of settings that might fix it."""

    code: str
    message: str
    help: str
    fields: tuple[str, ...]  # the settings whose lines in the job's file to show
    fixes: tuple[Change, ...] = ()


def violations(job: JobSettings, shape: Shape, gpu: Accelerator) -> list[Violation]:
    """Return the rules that a job breaks. A group of rules is checked only if those that it builds on hold."""
    if broken := list(_check_shape(shape)):
        return broken
    broken = list(_check_grid(job, shape.stack))
    if not broken:
        broken = [*_check_expert(job, shape.stack), *_check_batch(job)]
    return [*broken, *_check_pipeline(job, shape.stack), *_check_sequence(job, shape), *_check_other(job, gpu)]


def nearest_plans(check: Callable[[Change], list[Violation]]) -> list[Change]:
    """Return the smallest sets of changes that leave no violation, by a breadth-first search over the fixes."""
    plans: list[Change] = []
    queue: deque[Change] = deque([{}])
    seen: list[Change] = []
    while queue and len(plans) < _PLANS_OFFERED and len(seen) < _PLANS_TRIED:
        change = queue.popleft()
        if change in seen or any(plan.items() <= change.items() for plan in plans):
            continue
        seen.append(change)
        if broken := check(change):
            queue += (change | fix for fix in broken[0].fixes)
        else:
            plans.append(change)
    return plans


def _with_neighbours(code: str, message: str, name: str, value: int, options: list[int], *more: Change) -> Violation:
    """Return a violation whose fixes are the options on either side of a setting's value."""
    near, label = neighbours(value, options), name.replace("_", " ")
    fixes = (*({name: option} for option in near), *more)
    remedy = f"use {label} {' or '.join(map(str, near))}" if near else f"no {label} works with the other settings"
    return Violation(code, message, remedy, (name,), fixes)


def _multiples(value: int, step: int) -> list[int]:
    return [multiple for multiple in (value // step * step, (value // step + 1) * step) if multiple]


def _check_shape(shape: Shape) -> Iterator[Violation]:
    towers = [(name, tower.stack) for name, tower in (("vision", shape.vision), ("second", shape.second)) if tower]
    for name, stack in [("", shape.stack), *towers]:
        for violation in _check_stack(stack):
            yield (
                violation._replace(message=f"in {name}, {violation.message}", fields=(name,), fixes=())
                if name
                else violation
            )


def _check_stack(stack: Stack) -> Iterator[Violation]:
    if not stack.head_dim and stack.hidden % stack.heads:
        message = f"{stack.heads} heads do not divide hidden size {stack.hidden}"
        yield _with_neighbours("heads-do-not-divide", message, "heads", stack.heads, divisors(stack.hidden))
    if stack.heads % stack.key_heads:
        message = f"{stack.key_heads} key and value heads do not divide {plural(stack.heads, 'head')}"
        yield _with_neighbours("heads-do-not-divide", message, "kv_heads", stack.key_heads, divisors(stack.heads))
    if stack.experts and not stack.top_k:
        yield Violation("missing-value", "the model has experts, and no top_k", "pass --top-k, such as 2", ("experts",))
    elif stack.top_k > stack.experts > 0:
        message = f"top_k {stack.top_k} is more than the {plural(stack.experts, 'expert')}"
        yield _with_neighbours("bad-value", message, "top_k", stack.top_k, [stack.experts])
    if stack.experts and not any(map(stack.has_experts, range(stack.layers))):
        message = f"the model has experts, but none of its {plural(stack.layers, 'layer')} comes after the dense ones"
        yield Violation(
            "bad-value", message, "use more layers or fewer dense ones, or pass --experts 0", ("layers", "dense_layers")
        )


def _check_grid(job: JobSettings, stack: Stack) -> Iterator[Violation]:
    gpus, tp = job.gpus, job.tp
    split = {
        plural(stack.heads, "head"): stack.heads,
        f"the MLP's width of {stack.mlp_width:,}": 0 if stack.all_have_experts else stack.mlp_width,
        f"the shared experts' width of {stack.shared_ffn:,}": stack.shared_ffn if stack.experts else 0,
        plural(gpus, "GPU"): gpus,
    }

    def suits_keys(tp: int) -> bool:
        return not (stack.key_heads % tp and tp % stack.key_heads)

    options = list(filter(suits_keys, divisors(gcd(*split.values()))))
    if uneven := [what for what, count in split.items() if count % tp]:
        yield _with_neighbours(
            "tp-does-not-divide", f"tp {tp} does not divide {' or '.join(uneven)}", "tp", tp, options
        )
    elif not suits_keys(tp):
        message = f"tp {tp} is neither a divisor nor a multiple of {stack.key_heads} key and value heads"
        yield _with_neighbours("tp-does-not-divide", message, "tp", tp, options)
    elif gpus % (tp * job.pp):
        message = f"tp {tp} x pp {job.pp} does not divide {plural(gpus, 'GPU')}"
        yield _with_neighbours("pp-does-not-divide", message, "pp", job.pp, divisors(gpus // tp))
    elif gpus % (tp * job.pp * job.cp):
        message = f"tp {tp} x pp {job.pp} x cp {job.cp} does not divide {plural(gpus, 'GPU')}"
        yield _with_neighbours("cp-does-not-divide", message, "cp", job.cp, divisors(gpus // (tp * job.pp)))


def _check_expert(job: JobSettings, stack: Stack) -> Iterator[Violation]:
    ranks, etp, sharing = job.gpus // job.pp, job.etp, job.dp * job.cp
    if job.ep > 1 and not stack.experts:
        yield _with_neighbours("ep-does-not-divide", f"ep is {job.ep}, and the model has no experts", "ep", job.ep, [1])
    elif stack.experts and (stack.expert_width % etp or ranks % etp):
        what = (
            f"an expert's width of {stack.expert_width:,}" if ranks % etp == 0 else f"a stage's {plural(ranks, 'GPU')}"
        )
        options = divisors(gcd(stack.expert_width, ranks))
        yield _with_neighbours("tp-does-not-divide", f"etp {etp} does not divide {what}", "etp", etp, options)
    elif stack.experts and (stack.experts % job.ep or ranks % (etp * job.ep)):
        message = (
            f"ep {job.ep} does not divide {plural(stack.experts, 'expert')}"
            if stack.experts % job.ep
            else f"ep {job.ep} x etp {etp} does not divide a stage's {plural(ranks, 'GPU')}"
        )
        options = divisors(gcd(stack.experts, ranks // etp))
        whole_experts = [{"etp": 1}] if etp > 1 else []
        yield _with_neighbours("ep-does-not-divide", message, "ep", job.ep, options, *whole_experts)
    else:
        # Dense and expert weights have the same number of whole copies.
        expert_sharing = ranks // (etp * job.ep) if stack.experts else sharing
        options = sorted(sharing // copies for copies in divisors(gcd(sharing, expert_sharing)))
        if job.zero_group not in options:
            message = f"zero_group {job.zero_group} does not divide the {plural(sharing, 'data-parallel rank')}"
            if expert_sharing != sharing:
                message += f" and the {expert_sharing} of an expert alike"
            yield _with_neighbours("shards-do-not-divide", message, "zero_group", job.zero_group, options)


def _check_batch(job: JobSettings) -> Iterator[Violation]:
    dp, batch = job.dp, job.global_batch
    per_round = dp * job.micro_batch
    directions = job.schedule.directions
    least = directions * job.pp * per_round if directions > 1 else per_round
    options = [size for size in _multiples(batch, per_round * directions) if size >= least] or [least]
    fixes = tuple({"global_batch": size} for size in options)
    remedy = f"use a global batch of {' or '.join(map(str, options))}"
    if batch % per_round:
        message = f"global batch {batch} is not a multiple of micro batch {job.micro_batch} x DP {dp}"
        remedy = f"DP {dp} needs a global batch of at least {least}" if batch < per_round else remedy
        smaller = [{"micro_batch": gcd(job.micro_batch, batch // dp)}] if batch % dp == 0 else []
        yield Violation("batch-does-not-divide", message, remedy, ("global_batch", "micro_batch"), (*fixes, *smaller))
    elif batch < least or batch // per_round % directions:
        message = (
            f"{job.schedule.name} needs an even number of micro-batches, at least twice the {job.pp} stages; "
            f"global batch {batch} gives {batch // per_round} on each of {dp} DP ranks"
        )
        yield Violation("batch-does-not-divide", message, remedy, ("global_batch", "schedule"), (*fixes, _USE_1F1B))
    elif 2 * job.pp * job.vpp * (batch // per_round) > limits.PASSES:
        message = f"the job has over {limits.PASSES:,} forward and backward passes, which is the limit"
        yield Violation("too-large", message, "lower the global batch, or raise the micro-batch", ("global_batch",))


def _check_pipeline(job: JobSettings, stack: Stack) -> Iterator[Violation]:
    parts, split = job.pp * job.vpp, job.chunk_layers
    if job.pp % job.schedule.directions:
        message = f"{job.schedule.name} needs an even number of stages, and pp is {job.pp}"
        even = [pp for pp in divisors(job.gpus // gcd(job.gpus, job.tp * job.cp)) if pp % 2 == 0]
        yield _with_neighbours("bad-schedule", message, "pp", job.pp, even, _USE_1F1B)
    elif job.vpp > 1 and not job.schedule.can_interleave:
        message = f"{job.schedule.name} does not interleave, and vpp is {job.vpp}"
        yield _with_neighbours("bad-schedule", message, "vpp", job.vpp, [1], _USE_1F1B)
    elif split and (len(split) != parts or sum(split) != stack.layers):
        message = f"chunk_layers puts {plural(sum(split), 'layer')} in {plural(len(split), 'chunk')}"
        remedy = f"give {plural(parts, 'number')} (pp {job.pp} x vpp {job.vpp}) that add up to {stack.layers}"
        yield Violation("bad-split", message, remedy, ("chunk_layers",), ({"chunk_layers": None},))
    elif 0 in split[1:-1]:
        message = "chunk_layers leaves a chunk empty, which only the first and the last may be"
        yield Violation("bad-split", message, "give that chunk a layer", ("chunk_layers",), ({"chunk_layers": None},))
    elif not split and parts > stack.layers:
        message = f"pp {job.pp} x vpp {job.vpp} is more chunks than the model's {plural(stack.layers, 'layer')}"
        fewer = max(pp for pp in divisors(job.pp) if pp <= stack.layers)
        fix = {"vpp": stack.layers // job.pp} if job.pp <= stack.layers else {"pp": fewer}
        yield Violation("too-many-chunks", message, f"keep pp x vpp at or below {stack.layers}", ("pp", "vpp"), (fix,))


def _check_sequence(job: JobSettings, shape: Shape) -> Iterator[Violation]:
    seq, stack = job.seq, shape.stack
    ring = job.cp > 1 and job.cp_mode is CpMode.RING
    shared = job.tp if job.sequence_parallel else 1
    if job.decodes and job.cp > 1:
        yield _with_neighbours(
            "cp-does-not-divide", "a decode step has one token a sequence, which CP cannot split", "cp", job.cp, [1]
        )
    elif job.decodes and job.micro_batch % shared:
        message = (
            f"sequence parallelism cannot split a decode step's {plural(job.micro_batch, 'token')} over tp {job.tp}"
        )
        off = {"sequence_parallel": False, **({"overlap_tp": False} if job.overlap_tp else {})}
        yield _with_neighbours(
            "seq-does-not-divide", message, "micro_batch", job.micro_batch, _multiples(job.micro_batch, shared), off
        )
    elif not job.decodes and seq % (step := job.cp * (shared * 2 // gcd(shared, 2) if ring else shared)):
        causes = {f"tp {job.tp} under sequence parallelism": shared, f"cp {job.cp}": job.cp}
        needs = " and ".join(cause for cause, ranks in causes.items() if ranks > 1)
        message = f"seq {seq} is not a multiple of {step}, as {needs} would need"
        if ring:
            message += " (a ring gives each rank two pieces, to even out the causal mask)"
        yield _with_neighbours("seq-does-not-divide", message, "seq", seq, _multiples(seq, step))
    key_heads = max(stack.key_heads // job.tp, 1)
    if job.cp_mode is CpMode.ALLTOALL and key_heads % job.cp:
        message = f"all-to-all cannot split a TP rank's {plural(key_heads, 'key and value head')} over cp {job.cp}"
        yield _with_neighbours(
            "cp-does-not-divide", message, "cp", job.cp, divisors(key_heads), {"cp_mode": CpMode.RING}
        )
    if job.image_tokens > seq:
        message = f"image_tokens {job.image_tokens} is more than the sequence's {seq}"
        yield _with_neighbours("bad-value", message, "image_tokens", job.image_tokens, [seq])


def _check_other(job: JobSettings, gpu: Accelerator) -> Iterator[Violation]:
    usual = Precision.BF16 if gpu.has_bf16 else Precision.FP16
    for name in ("precision", "grad_precision"):
        value = getattr(job, name)
        if not (peak_flops_per_s(gpu, value) or (name, value) == ("grad_precision", Precision.FP32)):
            remedy = f"use {name} {usual}, or another accelerator"
            lacks = (
                "no FP32 rate is known for the {}" if value is Precision.FP32 else f"the {{}} has no {value.upper()}"
            )
            yield Violation("no-such-precision", lacks.format(gpu.name), remedy, (name,), ({name: usual},))
    if job.quantization is not Quantization.NONE:
        if job.precision.is_narrow:
            message = f"quantized weights go with 16-bit GEMMs, and the precision is {job.precision}"
            yield Violation("bad-value", message, "give one of the two", ("quantization",), ({"precision": usual},))
        if job.trains and not job.lora_rank:
            message = "quantized weights cannot be trained"
            yield Violation("bad-value", message, "train adapters", ("quantization",), ({"lora_rank": 16},))
    if job.overlap_tp and not job.sequence_parallel:
        fixes = {"sequence_parallel": True}, {"overlap_tp": False}
        message = "overlap_tp needs sequence parallelism, whose pieces it overlaps"
        yield Violation("bad-value", message, "turn that on", ("overlap_tp", "sequence_parallel"), fixes)
