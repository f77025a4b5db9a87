"""An accelerator's settings as options of `fs.init`, and those that cannot be honoured."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from accelerate import DistributedType

import funcshard as fs
from funcshard.integrations.options import precision_of

Case = tuple[object, str, str]
"""Whether it applies, the setting's name, and what to do."""

COMPUTE = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
REPLACED = "Remove it, and choose a level with sharded(..., shard=...)."
DATA_PARALLEL = "funcshard is data parallel. Remove it, and use shard='params' to fit the model."
SAME_BUFFERS = "All ranks hold the same buffers. Remove it."
_PLUGINS = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM)
_ARGUMENTS = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin")


def refuse(what: str, cases: Iterable[Case]) -> None:
    if found := [f"{name}. {advice}" for applies, name, advice in cases if applies]:
        raise ValueError(f"A sharded {what} cannot honour " + "\nNor ".join(found))


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """Before the accelerator is made, which would set them up."""
    cases = [(arguments.get(name), name, REPLACED) for name in _ARGUMENTS]
    cases += [(arguments.get("parallelism_config"), "parallelism_config", DATA_PARALLEL)]
    refuse("accelerator", cases)


def of_the_launch(accelerator: Any, on_cpu: str) -> list[Case]:
    """What `accelerate config` or the launcher has set up. `on_cpu` is the argument for that."""
    kind, ranks = accelerator.distributed_type, fs.world_size()
    return [
        (kind in _PLUGINS, f"{kind.value} in accelerate's configuration", REPLACED),
        (accelerator.parallelism_config, "accelerate's parallelism_config", DATA_PARALLEL),
        (accelerator.mixed_precision == "fp8", "mixed_precision='fp8'", "Use bf16."),
        (
            accelerator.num_processes != ranks,
            f"a launch of {ranks} ranks, of which accelerate sees {accelerator.num_processes}",
            f"Without GPUs, pass {on_cpu}.",
        ),
    ]


def check(accelerator: Any) -> None:
    ddp, dynamo = accelerator.ddp_handler, accelerator.state.dynamo_plugin
    several, device = accelerator.num_processes > 1, accelerator.device
    cases = [
        *of_the_launch(accelerator, "cpu=True"),
        (device.type not in ("cpu", "cuda"), f"the device {device}", "Use CUDA, or cpu=True."),
        (
            ddp and ddp.comm_hook.value != "no",
            "comm_hook",
            "Gradients travel in the compute dtype.",
        ),
        (several and ddp and not ddp.broadcast_buffers, "broadcast_buffers=False", SAME_BUFFERS),
        (
            dynamo.backend not in ("NO", "INDUCTOR") or dynamo.mode not in (None, "default"),
            f"dynamo's backend {dynamo.backend.value} in mode {dynamo.mode}",
            "Pass dynamo_backend='inductor' alone.",
        ),
        (
            accelerator.autocast_handler and not accelerator.autocast_handler.enabled,
            "AutocastKwargs(enabled=False)",
            "Forward has 16-bit weights, and so needs autocast. Remove it.",
        ),
    ]
    refuse("accelerator", cases)
    if scaler := accelerator.scaler:
        precision_of(torch.float16, scaler)


def init_options(accelerator: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    # On a CPU, accelerate ignores fp16.
    compute = COMPUTE[accelerator.mixed_precision if accelerator.native_amp else "no"]
    precision = given.get("precision") or precision_of(compute, accelerator.scaler)
    check_precision(precision, compute, "mixed_precision")
    timeout = accelerator.init_handler and accelerator.init_handler.timeout
    options = {"timeout": timeout.total_seconds()} if timeout else {}
    return {**options, **given, "precision": precision, "device": accelerator.device}


def check_precision(given: object, compute: torch.dtype, setting: str) -> None:
    if not isinstance(given, fs.Precision) or given.compute != compute:
        raise ValueError(
            f"The trainer computes in {compute}, but sharded got precision={given!r}. Set "
            f"{setting} there. `precision` takes only an fs.Precision of that dtype."
        )
