"""The two fused operations of a step. Each has a Triton kernel and a torch twin."""

from funcshard.ops.arguments import ALIGN, AdamW, Average, Segments, StepScalars
from funcshard.ops.reduce import average, reduce
from funcshard.ops.update import update

__all__ = ["ALIGN", "AdamW", "Average", "Segments", "StepScalars", "average", "reduce", "update"]
