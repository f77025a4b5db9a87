"""What a sharded trainer cannot honour, and so refuses by name before it trains."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from accelerate import DistributedType  # type: ignore[import-untyped, unused-ignore]
from transformers import Trainer, TrainerCallback

import funcshard as fs
from funcshard.integrations.adapter import may_shard_weights

_NOT_OPTIONS = {
    "model": "Pass the model to the trainer.",
    "optimizer": "Choose it with the `optim` argument, or the trainer's `optimizers`.",
    "trainable": "Set `requires_grad` on the model's parameters.",
    "device": "The training arguments choose it.",
}
_STEP = ("training_step", "_clip_grad_norm", "_get_grad_norm", "_run_epoch")
"""An override of one of these would expect to run backward, or to find gradients in the module."""
_OFFLINE = {"SFTTrainer", "DPOTrainer", "KTOTrainer", "RewardTrainer"}
"""TRL's trainers whose `training_step` adds nothing but `activation_offloading`."""
_PLUGINS = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM)
_REPLACED = "Remove it, and choose a level with sharded(..., shard=...)."
_DATA_PARALLEL = "funcshard is data parallel. Remove it, and use shard='params' to fit the model."


def _refuse(cases: Iterable[tuple[object, str, str]]) -> None:
    if found := [f"{name}. {advice}" for applies, name, advice in cases if applies]:
        raise ValueError("A sharded trainer cannot honour " + "\nNor ".join(found))


def check_options(options: Mapping[str, Any]) -> None:
    known = [name for name in inspect.signature(fs.init).parameters if name not in _NOT_OPTIONS]
    for name in options.keys() - known:
        advice = _NOT_OPTIONS.get(name, f"Its options are {', '.join(known)}.")
        raise TypeError(f"sharded takes no option {name!r}. {advice}")
    # `fs.init` would say so only once the model and the data have been loaded.
    if (options.get("shard") or "grads") not in (levels := ("optimizer", "grads", "params")):
        raise ValueError(f"shard must be one of {levels}, not {options['shard']!r}.")


def check_class(kind: type) -> None:
    for base in kind.__mro__:
        library = base.__module__.partition(".")[0]
        is_offline = library == "trl" and base.__name__ in _OFFLINE
        if base is Trainer or library == "funcshard" or is_offline:
            continue
        advice = "funcshard runs backward and clips. Put what is your own into compute_loss."
        if library == "trl":
            advice = f"Of TRL's trainers, it takes {', '.join(sorted(_OFFLINE))}."
        _refuse((name in vars(base), f"{base.__name__}.{name}", advice) for name in _STEP)


def check_arguments(args: Any, options: Mapping[str, Any]) -> None:
    """Call this before the accelerator is made, which would set some of them up."""
    several, at_params = fs.world_size() > 1, may_shard_weights(options)
    optim = getattr(args.optim, "value", args.optim)
    cases = [
        (args.deepspeed, "deepspeed", _REPLACED),
        (args.fsdp, "fsdp", _REPLACED),
        (args.parallelism_config, "parallelism_config", _DATA_PARALLEL),
        (args.auto_find_batch_size, "auto_find_batch_size", "Pass memory='auto' to sharded."),
        (args.save_on_each_node, "save_on_each_node", "Use an output_dir that all hosts see."),
        (
            optim.endswith(("lomo", "_layerwise")),
            f"optim={optim!r}",
            "It updates weights during backward. Choose another.",
        ),
        (
            getattr(args, "activation_offloading", False),
            "activation_offloading",
            "Use activation_checkpointing.",
        ),
        (
            args.torch_compile_backend not in (None, "inductor") or args.torch_compile_mode,
            "torch_compile_backend or torch_compile_mode",
            "Pass torch_compile=True alone.",
        ),
        (
            several and args.enable_jit_checkpoint,
            "enable_jit_checkpoint on several ranks",
            "Each would save at a step of its own. Use save_steps.",
        ),
        (
            several and args.ddp_broadcast_buffers is False,
            "ddp_broadcast_buffers=False",
            "All ranks hold the same buffers. Remove it.",
        ),
        (
            at_params and (args.bf16_full_eval or args.fp16_full_eval),
            "bf16_full_eval or fp16_full_eval at shard='params' or with memory=",
            "Use bf16 or fp16, which evaluate with 16-bit weights too.",
        ),
        (
            options.get("ema") and args.save_only_model and args.load_best_model_at_end,
            "save_only_model with load_best_model_at_end and an EMA",
            "The best checkpoint would lack its EMA. Remove save_only_model.",
        ),
    ]
    _refuse(cases)


def check_launch(trainer: Any) -> None:
    """What the launcher, or the way in which the model was loaded, has set up."""
    accelerator, ranks = trainer.accelerator, fs.world_size()
    cases = [
        (
            accelerator.distributed_type in _PLUGINS,
            f"{accelerator.distributed_type.value} in accelerate's configuration",
            _REPLACED,
        ),
        (accelerator.parallelism_config, "accelerate's parallelism_config", _DATA_PARALLEL),
        (accelerator.mixed_precision == "fp8", "mixed_precision='fp8'", "Use bf16."),
        (trainer.is_model_parallel, "a device_map with other devices", _DATA_PARALLEL),
        (trainer.is_distributed_loading_by_transformers, "distributed_config", _DATA_PARALLEL),
        (
            trainer.args.n_gpu > 1,
            "several GPUs in one process",
            "Start a process for each with torchrun, or show it one with CUDA_VISIBLE_DEVICES.",
        ),
        (
            accelerator.num_processes != ranks,
            f"a launch of {ranks} ranks, of which accelerate sees {accelerator.num_processes}",
            "Without GPUs, pass use_cpu=True.",
        ),
    ]
    _refuse(cases)


def check_callbacks(callbacks: Iterable[TrainerCallback]) -> None:
    event = "on_pre_optimizer_step"
    advice = "The module never holds gradients. Use on_step_end, and the logged grad_norm."
    owners = ((each, getattr(getattr(each, event), "__module__", "") or "") for each in callbacks)
    own = (each for each, module in owners if not module.startswith("transformers."))
    _refuse((True, f"{type(each).__name__}.{event}", advice) for each in own)
