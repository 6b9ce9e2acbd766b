"""Compute time: an operator takes as long as its arithmetic or its memory traffic, whichever is slower."""

from dataclasses import dataclass

from simfront.hardware import Accelerator

ELEMENT_BYTES = 2  # BF16
MEMORY_EFFICIENCY = 0.8  # the share of datasheet bandwidth that streaming kernels usually reach


@dataclass(frozen=True, slots=True)
class Roofline:
    """Times, in nanoseconds, on one accelerator."""

    gpu: Accelerator

    def operator(self, flops: float, moved_bytes: float) -> float:
        arithmetic_s = flops / (self.gpu.flops_per_s * self.gpu.matmul_efficiency)
        return 1e9 * max(arithmetic_s, moved_bytes / (self.gpu.memory_bytes_per_s * MEMORY_EFFICIENCY))

    def matmul(self, m: int, k: int, n: int) -> float:
        """An m x k matrix times a k x n one. Each of its two gradients costs the same."""
        return self.operator(2 * m * k * n, ELEMENT_BYTES * (m * k + k * n + m * n))

    def stream(self, elements: float) -> float:
        """An element-wise operator that reads and writes this many elements in all."""
        return self.operator(0, ELEMENT_BYTES * elements)
