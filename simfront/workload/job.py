"""A model and a training plan, and the checks that make it concrete."""

from dataclasses import dataclass, fields, replace
from math import gcd
from numbers import Integral

from simfront import limits
from simfront.diagnostics import Diagnostic, Findings, plural, quote, refuse, suggest
from simfront.hardware import Accelerator, accelerator
from simfront.workload.layout import Layout, divisors, nearest
from simfront.workload.models import Shape, presets
from simfront.workload.schedule import Schedule, split_evenly

_LARGEST = {"gpus": limits.GPUS, "layers": 10_000, "global_batch": 2**31}
_LARGEST_OTHER = 2**24
_VOCABULARY_ALIGNMENT = 128  # per rank, as Megatron-LM pads it


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """A dense GPT, trained in BF16 with tensor, pipeline and data parallelism.

    Parameters
    ----------
    model
        A preset, such as "gpt-7b". `layers`, `hidden` and `heads` override it; all three together replace it.
    gpus, gpu
        How many accelerators, and which. By default, the cluster's.
    tp, pp, vpp
        Tensor-parallel ranks, pipeline stages, and interleaved chunks per stage. The other ranks are data-parallel.
    seq
        Tokens in a sequence. By default, the model's context length.
    global_batch, micro_batch
        In sequences. The global batch defaults to one micro-batch per stage on each data-parallel rank.
    """

    model: str | None = None
    gpus: int | None = None
    gpu: str | None = None
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    seq: int | None = None
    global_batch: int | None = None
    micro_batch: int = 1
    layers: int | None = None
    hidden: int | None = None
    heads: int | None = None

    def __post_init__(self) -> None:
        findings = Findings()
        for field in fields(self):
            value, largest = getattr(self, field.name), _LARGEST.get(field.name, _LARGEST_OTHER)
            if value is None and field.default is None:
                continue
            if field.name in ("model", "gpu"):
                if not isinstance(value, str):
                    findings.error("bad-value", f"{field.name} is {value!r}", "give the name of a preset")
            elif isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= largest:
                findings.error("bad-value", f"{field.name} is {value!r}", f"give a whole number from 1 to {largest:,}")
            else:
                object.__setattr__(self, field.name, int(value))  # numpy's integers overflow, and are not JSON
        findings.stop_on_errors()


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    """A job that works, with nothing left to default."""

    shape: Shape
    parameters: int  # before the vocabulary is padded
    gpu: Accelerator
    layout: Layout
    schedule: Schedule
    seq: int
    micro_batch: int
    split: tuple[int, ...]  # layers in each part of the model
    diagnostics: tuple[Diagnostic, ...]


def resolve(job: Job, cluster_gpus: int | None = None, cluster_gpu: str | None = None) -> Setup:
    """Fill in a job's defaults, or raise SimfrontError with everything that does not add up."""
    findings = Findings()
    shape, gpu = _shape(job), _accelerator(job.gpu, cluster_gpu, findings)
    gpus = job.gpus or cluster_gpus
    if gpus is None:
        raise refuse("missing-value", "the number of GPUs is not given", "pass --gpus")
    if cluster_gpus and gpus > cluster_gpus:
        message = f"the job needs {gpus} GPUs, and the cluster has {cluster_gpus}"
        findings.error("too-few-gpus", message, f"use a larger cluster, such as -n hpn{gpus}, or lower --gpus")
    chunks = job.vpp if job.pp > 1 else 1
    _check_shape(job, shape, gpus, chunks, findings)
    dp = max(gpus // (job.tp * job.pp), 1)
    per_round = dp * job.micro_batch
    global_batch = job.global_batch or per_round * job.pp
    if global_batch % per_round and gpus % (job.tp * job.pp) == 0:
        below = global_batch // per_round * per_round
        findings.error(
            "batch-does-not-divide",
            f"global batch {global_batch} is not a multiple of micro batch {job.micro_batch} x DP {dp}",
            f"use a global batch of {below} or {below + per_round}"
            if below
            else f"DP {dp} needs a global batch of at least {per_round}",
        )
    schedule = Schedule(stages=job.pp, chunks=chunks, micro_batches=global_batch // per_round)
    if 2 * job.pp * chunks * schedule.micro_batches > limits.PASSES:
        message = f"the job has over {limits.PASSES:,} forward and backward passes, which is the limit"
        findings.error("too-large", message, "lower the global batch, or raise the micro-batch")
    findings.stop_on_errors()

    seq, split = job.seq or shape.positions, split_evenly(shape.layers, job.pp * chunks)
    defaults = {"seq": (job.seq, seq), "global batch": (job.global_batch, global_batch)}
    if assumed := [f"{name} {value}" for name, (given, value) in defaults.items() if given is None]:
        findings.note("job-defaults", f"not given, so assumed: {', '.join(assumed)}")
    if job.vpp != chunks:
        findings.note("no-effect", "--vpp has no effect, since there is one pipeline stage")
    if len(set(split)) > 1:
        findings.note("uneven-layers", f"{shape.layers} layers do not split evenly; in model order they went {split}")
    parameters = shape.parameters
    if padding := -shape.vocabulary % (_VOCABULARY_ALIGNMENT * job.tp):
        shape = replace(shape, vocabulary=shape.vocabulary + padding)
        findings.note(
            "vocabulary-padded", f"the vocabulary was padded to {shape.vocabulary}, to split over tp {job.tp}"
        )
    schedule.note_short_rounds(findings)
    return Setup(
        shape=shape,
        parameters=parameters,
        gpu=gpu,
        layout=Layout(tp=job.tp, pp=job.pp, dp=dp),
        schedule=schedule,
        seq=seq,
        micro_batch=job.micro_batch,
        split=tuple(split),
        diagnostics=findings.diagnostics(),
    )


def _shape(job: Job) -> Shape:
    given = {name: value for name in ("layers", "hidden", "heads") if (value := getattr(job, name))}
    if job.model is None:
        if len(given) < 3:
            remedy = f"pass --model ({', '.join(presets())}), or all of --layers, --hidden and --heads"
            raise refuse("missing-value", "the model is not given", remedy)
        return Shape(**given)
    if job.model.lower() not in presets():
        raise refuse("unknown-model", f"unknown model {quote(job.model)}", suggest(job.model, presets()))
    return replace(presets()[job.model.lower()], **given)


def _accelerator(asked: str | None, on_cluster: str | None, findings: Findings) -> Accelerator:
    name = asked or on_cluster
    if name is None:
        name = "A100"
        findings.note("gpu-assumed", f"no accelerator is named, so compute times are an {name}'s", "pass --gpu")
    elif on_cluster and name.lower() != on_cluster.lower():
        findings.note(
            "gpu-differs", f"compute times are for {name}, and the links are those of the {on_cluster} cluster"
        )
    try:
        return accelerator(name)
    except ValueError as error:
        raise refuse("unknown-gpu", f"there is no compute model for {quote(name)}", f"pass --gpu; {error}") from None


def _check_shape(job: Job, shape: Shape, gpus: int, chunks: int, findings: Findings) -> None:
    if shape.hidden % shape.heads:
        message = f"{shape.heads} heads do not divide hidden size {shape.hidden}"
        findings.error("heads-do-not-divide", message, f"use {nearest(shape.heads, divisors(shape.hidden))} heads")
    remedy = f"use tp {nearest(job.tp, divisors(gcd(shape.heads, gpus)))}"
    if shape.heads % job.tp:
        findings.error("tp-does-not-divide", f"tp {job.tp} does not divide {plural(shape.heads, 'head')}", remedy)
    if gpus % job.tp:
        findings.error("tp-does-not-divide", f"tp {job.tp} does not divide {plural(gpus, 'GPU')}", remedy)
    elif gpus % (job.tp * job.pp):
        message = f"tp {job.tp} x pp {job.pp} does not divide {plural(gpus, 'GPU')}"
        findings.error("pp-does-not-divide", message, f"use pp {nearest(job.pp, divisors(gpus // job.tp))}")
    if job.pp * chunks > shape.layers:
        message = f"pp {job.pp} x vpp {chunks} is more chunks than the model's {plural(shape.layers, 'layer')}"
        findings.error("too-many-chunks", message, f"keep pp x vpp at or below {shape.layers}")
