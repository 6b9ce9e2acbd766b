"""`build_model`: a whole model as a list of layers. Identical layers are one object."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from simfront.workload.choices import Part, Recompute
from simfront.workload.layers import ends
from simfront.workload.layers.attention import attention
from simfront.workload.layers.builder import LayerBuilder, StackView
from simfront.workload.layers.config import LayerConfig
from simfront.workload.layers.delta_net import delta_net
from simfront.workload.layers.feed_forward import feed_forward
from simfront.workload.layers.steps import Cost, Layer, Role, Size, Step
from simfront.workload.models import LayerKind, Shape, Stack

_ADAPTER_LAUNCHES = 2  # that a LoRA adapter adds to each GEMM of its matrix


class NamedLayer(NamedTuple):
    name: str  # "embedding", "0", "1", ..., "output"; or a tower's, such as "vision 0"
    layer: Layer


class Model(NamedTuple):
    """One rank's view of every layer of a model, in forward order."""

    before: list[NamedLayer]  # what the first chunk has besides its share of the stack
    stack: list[NamedLayer]
    after: list[NamedLayer]  # and the last

    @property
    def layers(self) -> list[Layer]:
        return [named.layer for named in (*self.before, *self.stack, *self.after)]


def build_model(shape: Shape, config: LayerConfig) -> Model:
    main = _main_view(shape, config)
    # Inference needs the logits of each sequence's last token alone.
    last = replace(main, tokens=Size().times(micro_batch=config.job.micro_batch), sequence_parallel=False)
    vision = list(_vision(shape, config))
    embedding = NamedLayer("embedding", _build_layer(config, main, lambda build: ends.embedding(build, shape)))
    output = NamedLayer(
        "output", _build_layer(config, main if config.job.trains else last, lambda build: ends.output(build, shape))
    )
    stack, second = list(_stack(config, main)), list(_second(shape, config, main if config.job.trains else last))
    further = list(_mtp_modules(shape, config, main, stack[-1].layer)) if config.job.trains else []

    # Gradients go back only as far as the first layer that is trained.
    cut = cache(_forward_only)
    groups: list[list[NamedLayer]] = []
    reached = False
    for group in (vision, [embedding], stack, [output, *further, *second]):
        groups.append([])
        for named in group:
            reached = reached or (config.job.trains and any(weights.trained for weights in named.layer.weights))
            groups[-1].append(named if reached else named._replace(layer=cut(named.layer)))
    return Model(groups[0] + groups[1], groups[2], groups[3])


def splits_over(stack: Stack, tp: int) -> bool:
    """Return whether a tower's layers divide among the TP ranks. If not, each rank runs all of the tower."""
    return not (stack.heads % tp or stack.key_heads % tp or stack.mlp_width % tp)


def _forward_only(layer: Layer) -> Layer:
    working_bytes = layer.working_bytes + layer.saved_bytes
    return replace(layer, backward=(), saved_bytes=0, kept_bytes=0, working_bytes=working_bytes)


def _main_view(shape: Shape, config: LayerConfig) -> StackView:
    layout, tokens = config.layout, Size().times(micro_batch=config.job.micro_batch)
    decodes = config.job.decodes
    return StackView(
        stack=shape.stack,
        tokens=tokens if decodes else tokens.times(seq=config.job.seq).over(cp=layout.cp),
        queries=1 if decodes else config.job.seq // layout.cp,
        context=config.job.seq,
        tp=layout.tp,
        cp=layout.cp,
        sequence_parallel=config.job.sequence_parallel,
        rotary=not shape.positions,
    )


def _tower_view(name: Part, stack: Stack, config: LayerConfig, tokens: Size, length: int) -> StackView:
    tp = config.layout.tp if splits_over(stack, config.layout.tp) else 1
    return StackView(
        stack=stack, tokens=tokens, queries=length, context=length, tp=tp, causal=name is Part.SECOND, tower=name
    )


def _vision(shape: Shape, config: LayerConfig) -> Iterator[NamedLayer]:
    if (tower := shape.vision) is None:
        return
    patches = tower.tokens * max(config.job.image_tokens, 1)
    tokens = Size().times(micro_batch=config.job.micro_batch, patches=patches)
    view = _tower_view(Part.VISION, tower.stack, config, tokens, patches)
    layers = [
        NamedLayer("vision patches", _build_layer(config, view, lambda build: ends.patches(build, tower))),
        *_stack(config, view),
        NamedLayer(
            "vision merger", _build_layer(config, view, lambda build: ends.merger(build, tower, shape.stack.hidden))
        ),
    ]
    for name, layer in layers:  # Without an image, only the weights are left.
        idle = replace(layer, forward=(), backward=(), saved_bytes=0, kept_bytes=0, working_bytes=0)
        yield NamedLayer(name, layer if config.job.image_tokens else idle)


def _second(shape: Shape, config: LayerConfig, main: StackView) -> Iterator[NamedLayer]:
    if (tower := shape.second) is None:
        return
    view = _tower_view(Part.SECOND, tower.stack, config, main.tokens.times(codes=tower.tokens), tower.tokens)
    yield NamedLayer(
        "second embedding", _build_layer(config, view, lambda build: ends.codes(build, tower, shape.stack.hidden))
    )
    yield from _stack(config, view)
    yield NamedLayer("second output", _build_layer(config, view, lambda build: ends.code_output(build, tower)))


def _mtp_modules(shape: Shape, config: LayerConfig, view: StackView, last: Layer) -> Iterator[NamedLayer]:
    """Yield the layers of multi-token prediction. Each module copies the last layer, and shares the output matrix."""
    for index in range(shape.mtp_layers):
        yield NamedLayer(f"mtp input {index}", _build_layer(config, view, ends.mtp_projection))
        yield NamedLayer(f"mtp {index}", last)
        yield NamedLayer(
            f"mtp output {index}", _build_layer(config, view, lambda build: ends.output(build, shape, again=True))
        )


def _stack(config: LayerConfig, view: StackView) -> Iterator[NamedLayer]:
    @cache
    def layer(kind: LayerKind) -> Layer:
        def fill(build: LayerBuilder) -> None:
            build.save(build.value_bytes * build.local_tokens * view.stack.hidden)
            with build.checkpoint(Recompute.FULL):
                (delta_net if build.stack.linear_value_heads else attention)(build)
                feed_forward(build, experts=kind.experts)
                if build.stack.layer_embedding:
                    ends.layer_embedding(build)

        built = _build_layer(config, replace(view, stack=view.stack.of_kind(kind)), fill)
        if config.measured_s or config.job.cuda_graphs:
            return built
        return replace(
            built,
            forward=_with_launch_overhead(built.forward, config),
            backward=_with_launch_overhead(built.backward, config),
        )

    return (NamedLayer(name, layer(kind)) for name, kind in _named_kinds(view.stack, view.tower))


@lru_cache
def _named_kinds(stack: Stack, tower: Part | None) -> tuple[tuple[str, LayerKind], ...]:
    return tuple((f"{tower} {index}" if tower else str(index), stack.kind_of(index)) for index in range(stack.layers))


def _build_layer(config: LayerConfig, view: StackView, fill: Callable[[LayerBuilder], None]) -> Layer:
    build = LayerBuilder(config, view)
    fill(build)
    layer = build.finish()
    return _as_measured(layer, config) if config.measured_s else layer


def _with_launch_overhead(steps: tuple[Step, ...], config: LayerConfig) -> tuple[Step, ...]:
    """Add idle time to a pass that is shorter than the time that the host takes to launch its kernels."""
    roofline, busy_s, issued = config.roofline, 0.0, 0
    for step in steps:
        issued += bool(step.cost.moved_bytes) + bool(step.message and not (step.cover and config.job.overlap_tp))
        issued += _ADAPTER_LAUNCHES if config.adapted and step.cost.flops and step.operator != "attention" else 0
        busy_s += step.cost.time_s
        if step.message and step.message.stream is None and not step.cover:
            busy_s += step.message.sent_bytes(config.layout.size(step.message.group)) / config.gpu.link_bytes_per_s
    launch_us = roofline.efficiency.launch_us if config.job.trains else roofline.efficiency.inference_launch_us
    idle_s = roofline.idle(issued * launch_us * 1e-6).time_s - busy_s
    if idle_s <= 0:
        return steps
    role = Role.FORWARD if steps[0].role is Role.FORWARD else Role.INPUTS
    return Step(Cost(idle_s), role=role, module=steps[0].module, operator="launch_wait"), *steps


def _as_measured(layer: Layer, config: LayerConfig) -> Layer:
    """Scale each part, forward and backward, so that its forward pass takes the measured time."""
    modelled_s: dict[str, float] = {}
    for step in layer.forward:
        modelled_s[_part(step)] = modelled_s.get(_part(step), 0.0) + step.cost.time_s
    scale = {part: config.measured_s[part] / modelled_s[part] for part in config.measured_s.keys() & modelled_s.keys()}

    def scaled(steps: tuple[Step, ...]) -> tuple[Step, ...]:
        return tuple(
            step._replace(cost=step.cost._replace(time_s=step.cost.time_s * scale.get(_part(step), 1.0)))
            for step in steps
        )

    return replace(layer, forward=scaled(layer.forward), backward=scaled(layer.backward))


def _part(step: Step) -> str:
    """Return the part of a layer that AIOB would time a step in."""
    return _MEASURED_PARTS.get(step.module.partition("_")[0], "")


_MEASURED_PARTS = {
    "embedding": "embedding",
    "attention": "attention",
    "mlp": "mlp",
    "moe": "moe",
    "shared": "moe",
    "output": "output",
    "cross": "output",
}
