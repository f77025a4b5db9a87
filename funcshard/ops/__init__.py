"""The two fused operations of a step. Each has a Triton kernel and a torch twin."""

from funcshard.ops.arguments import ALIGN, AdamW, Segments, StepScalars
from funcshard.ops.reduce import average, reduce
from funcshard.ops.settings import Settings, settings_table
from funcshard.ops.update import update

__all__ = [
    "ALIGN",
    "AdamW",
    "Segments",
    "Settings",
    "StepScalars",
    "average",
    "reduce",
    "settings_table",
    "update",
]
