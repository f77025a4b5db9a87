"""What a sharded trainer cannot honour, and so refuses by name before it trains."""

from collections.abc import Mapping
from typing import Any

import funcshard as fs
from funcshard.integrations.accelerate._settings import (
    DATA_PARALLEL,
    REPLACED,
    SAME_BUFFERS,
    of_the_launch,
    refuse,
)
from funcshard.integrations.options import may_shard_weights


def check_arguments(args: Any, options: Mapping[str, Any]) -> None:
    """Call this before the accelerator is made, which would set some of them up."""
    several, at_params = fs.world_size() > 1, may_shard_weights(options)
    optim = getattr(args.optim, "value", args.optim)
    cases = [
        (args.deepspeed, "deepspeed", REPLACED),
        (args.fsdp, "fsdp", REPLACED),
        (args.parallelism_config, "parallelism_config", DATA_PARALLEL),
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
            SAME_BUFFERS,
        ),
        (
            at_params and (args.bf16_full_eval or args.fp16_full_eval),
            "bf16_full_eval or fp16_full_eval at shard='params' or with memory=",
            "Use bf16 or fp16, which evaluate with 16-bit weights too.",
        ),
        (
            options.get("context_parallel", 1) != 1 and hasattr(args, "num_generations"),
            "context_parallel in a trainer that generates",
            "It groups completions by rank. Remove it.",
        ),
        (
            options.get("ema") and args.save_only_model and args.load_best_model_at_end,
            "save_only_model with load_best_model_at_end and an EMA",
            "The best checkpoint would lack its EMA. Remove save_only_model.",
        ),
    ]
    refuse("trainer", cases)


def check_launch(trainer: Any) -> None:
    """What the launcher, or the way in which the model was loaded, has set up."""
    cases = [
        *of_the_launch(trainer.accelerator, "use_cpu=True"),
        (trainer.is_model_parallel, "a device_map with other devices", DATA_PARALLEL),
        (trainer.is_distributed_loading_by_transformers, "distributed_config", DATA_PARALLEL),
        (
            trainer.args.n_gpu > 1,
            "several GPUs in one process",
            "Start a process for each with torchrun, or show it one with CUDA_VISIBLE_DEVICES.",
        ),
    ]
    refuse("trainer", cases)
