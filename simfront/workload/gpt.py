"""The rows of a dense GPT under Megatron-style tensor parallelism, as one rank sees them.

Each block is a column-parallel product followed by a row-parallel one, so it all-reduces its output going forward and
its input gradient going backward (Shoeybi et al., "Megatron-LM", 2019, section 3).
"""

from simfront.workload.job import Setup
from simfront.workload.layout import Group
from simfront.workload.roofline import ELEMENT_BYTES, Roofline
from simfront.workload.rows import Op, Phase, Row

_FP32_BYTES = 4
# Adam in mixed precision reads the FP32 gradient, reads and writes three FP32 values, and writes the BF16 weight.
_ADAM_BYTES_PER_PARAMETER = 7 * _FP32_BYTES + ELEMENT_BYTES
# FlashAttention's backward pass has five matrix products where its forward pass has two.
_ATTENTION_BACKWARD = 2.5
_IDLE = Phase()
_IDLE_WEIGHTS = Phase(group=Group.DP, blocking=False)


class Gpt:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._time = Roofline(setup.gpu)
        self._tokens = setup.micro_batch * setup.seq
        self._hidden = setup.shape.hidden
        self._tp = setup.layout.tp
        self._words = setup.shape.vocabulary // self._tp
        self._activation = self._tokens * self._hidden  # elements
        self.activation_bytes = self._activation * ELEMENT_BYTES

    def part(self, index: int) -> list[Row]:
        """The rows of one micro-batch on one part of the model."""
        rows = [self._attention(), self._mlp()] * self._setup.split[index]
        first, last = index == 0, index == len(self._setup.split) - 1
        return ([self._embedding()] if first else []) + rows + (self._loss() if last else [])

    def step(self, stage: int) -> list[Row]:
        """The rows that a stage runs once an iteration, last row first, after its backward passes.

        The optimizer's time is in a forward column, at the start: iterations follow one another, so that is the same.
        """
        layout, parameters = self._setup.layout, self._parameters(stage)
        rows = [
            Row(
                "optimizer",
                (Phase(round(self._time.operator(0, parameters * _ADAM_BYTES_PER_PARAMETER))), _IDLE, _IDLE_WEIGHTS),
            )
        ]
        if layout.pp > 1 and stage in (0, layout.pp - 1):
            tied = Phase(0, Op.ALLREDUCE, Group.EMBEDDING, self._words * self._hidden * _FP32_BYTES)
            rows.append(Row("tied_embedding", (_IDLE, _IDLE, tied)))
        if layout.dp > 1:
            rows.append(Row("gradients", (_IDLE, _IDLE, Phase(0, Op.ALLREDUCE, Group.DP, parameters * _FP32_BYTES))))
        return rows

    def _parameters(self, stage: int) -> int:
        shape, pp = self._setup.shape, self._setup.layout.pp
        first, last = stage == 0, stage == pp - 1
        outside = (first or last) * self._words + first * shape.positions + last * 2
        return sum(self._setup.split[stage::pp]) * shape.layer_parameters(self._tp) + outside * self._hidden

    def _row(self, name: str, times_ns: tuple[float, float, float], forward_bytes: int, backward_bytes: int) -> Row:
        def phase(time_ns: float, size: int) -> Phase:
            return (
                Phase(round(time_ns), Op.ALLREDUCE, Group.TP, size) if size and self._tp > 1 else Phase(round(time_ns))
            )

        weights = _IDLE_WEIGHTS._replace(compute_ns=round(times_ns[2]))
        return Row(name, (phase(times_ns[0], forward_bytes), phase(times_ns[1], backward_bytes), weights))

    def _block(self, name: str, widths: tuple[int, int], core_ns: tuple[float, float]) -> Row:
        """LayerNorm, a product out to `widths[0]`, the core, a product back from `widths[1]`, and the residual."""
        products = self._time.matmul(self._tokens, self._hidden, widths[0])
        products += self._time.matmul(self._tokens, widths[1], self._hidden)
        forward = products + core_ns[0] + self._time.stream((2 + 3) * self._activation)
        backward = products + core_ns[1] + self._time.stream((3 + 3) * self._activation)
        return self._row(name, (forward, backward, products), self.activation_bytes, self.activation_bytes)

    def _attention(self) -> Row:
        width = self._hidden // self._tp
        # Two products of 2 * tokens * seq * width FLOPs each, of which a causal mask skips half.
        core = self._time.operator(2 * self._tokens * self._setup.seq * width, 4 * self._tokens * width * ELEMENT_BYTES)
        return self._block("attention_layer", (3 * width, width), (core, _ATTENTION_BACKWARD * core))

    def _mlp(self) -> Row:
        width = 4 * self._hidden // self._tp
        gelu = self._time.stream(self._tokens * width)
        return self._block("mlp_layer", (width, width), (2 * gelu, 3 * gelu))

    def _embedding(self) -> Row:
        lookup = self._time.stream(3 * self._activation)
        return self._row("embedding_layer", (lookup, 0, lookup), self.activation_bytes, 0)

    def _loss(self) -> list[Row]:
        product = self._time.matmul(self._tokens, self._hidden, self._words)
        norm = self._time.stream(self._activation)
        output = self._row("output_layer", (product + 2 * norm, product + 3 * norm, product), 0, self.activation_bytes)
        # Cross-entropy over a split vocabulary all-reduces three FP32 values a token: the largest logit, the
        # target's logit and the sum of exponentials. Each stands for one read and one write of the FP32 logits.
        sweep = self._time.operator(0, 2 * self._tokens * self._words * _FP32_BYTES)
        return [
            output,
            *(
                self._row(f"cross_entropy{step}", (sweep, sweep if step == 1 else 0, 0), self._tokens * _FP32_BYTES, 0)
                for step in (1, 2, 3)
            ),
        ]
