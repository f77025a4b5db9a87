"""The two fused operations of a step. Each has a Triton kernel and a torch twin."""

from funcshard.ops.reduce import reduce
from funcshard.ops.segments import ALIGN, Segments
from funcshard.ops.update import AdamW, Average, StepScalars, update

__all__ = ["ALIGN", "AdamW", "Average", "Segments", "StepScalars", "reduce", "update"]
